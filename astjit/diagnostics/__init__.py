"""What astjit tells the user: codes, messages, errors and their rendering."""
