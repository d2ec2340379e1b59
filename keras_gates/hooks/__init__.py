"""Gradient norms at every time step, in `fit` and on a tape."""
