"""The `keras-gates` command: arguments and printing."""
