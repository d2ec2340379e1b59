"""Training architectures on tasks, and comparing them."""
