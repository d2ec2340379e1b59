"""A compiler for one step of a recurrence. It imports no framework.

graph, step     what to compute
gradient        its derivative
reference       an interpreter, for NumPy or anything like it
analysis        what a step is like: its gates, its direct paths, whether it is affine
products        rewrites that leave few and large matrix products
stages          what runs once, for a chunk of steps, and at each step; what is kept for later
cpu/            the stages as machine code
"""
