"""How our classes are named in `.keras` files."""

import keras

register = keras.saving.register_keras_serializable("keras_gates")
