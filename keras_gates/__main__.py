"""`python -m keras_gates` is the `keras-gates` command."""

import sys

from keras_gates.cli.main import main

sys.exit(main())
