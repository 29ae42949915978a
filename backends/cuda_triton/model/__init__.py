"""PyTorch models: finding their operations, putting kernels in, and running them."""
