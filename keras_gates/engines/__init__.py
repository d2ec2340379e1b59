"""The two ways of running a cell over time, and the seam that picks one."""

import keras  # noqa: F401  (before any module here: see the hook in keras_gates/__init__.py)
