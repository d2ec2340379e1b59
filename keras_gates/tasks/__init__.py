"""Sequence tasks, prepared through TensorFlow Datasets."""
