"""For each kind of data, how it is encoded, scored and predicted."""
