from astjit.cli import main

main()
