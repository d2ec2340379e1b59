"""The functions that are emitted."""
