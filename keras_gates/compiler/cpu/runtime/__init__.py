"""Running kernels: command buffers, threads and memory."""
