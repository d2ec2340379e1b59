"""The ways of running a cell over time. `choice` lists them, and picks one for each call."""

import keras  # noqa: F401  (before any module here: see the hook in keras_gates/__init__.py)
