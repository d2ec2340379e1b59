"""Measurements on a model, returned as plain data."""
