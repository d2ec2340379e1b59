"""The fused CPU engine: a cell's `update`, compiled into a forward and a backward kernel.

tracing -> expression -> program    what to compute
forward, backward, matmul           the kernels, emitted through `ir` and compiled by `jit`
runner                              runs them on NumPy arrays, over `schedule` and `threads`
op                                  the differentiable TensorFlow function
"""
