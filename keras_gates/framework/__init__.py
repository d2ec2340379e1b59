"""What the package needs from Keras and TensorFlow beyond their public names."""

import keras  # noqa: F401  (before any module here: see the hook in keras_gates/__init__.py)
