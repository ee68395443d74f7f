"""`python -m astjit`, which is the `astjit` command."""

from astjit.cli import main

main()
