directories: []     # if empty, it backs up parts of Python's standard library
destination: "" # if empty, it creates a temporary directory
python: python3
