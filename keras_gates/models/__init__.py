"""From an architecture's name to a `keras.Model`."""
