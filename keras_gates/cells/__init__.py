"""Equations and initialisers."""

import keras  # noqa: F401  (before any module here: see the hook in keras_gates/__init__.py)
