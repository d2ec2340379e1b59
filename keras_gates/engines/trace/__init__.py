"""From a cell's step in `keras.ops` to the compiler's graph.

tracer        stands in for a tensor, and builds the graph as it is used
operations    Keras' ops, written on tracers
tensorflow    TensorFlow's own, as far as they are the same
recording     one run of a cell's step on tracers
steps         when to run it, and when not to believe it
"""
