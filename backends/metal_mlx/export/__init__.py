"""Winners as MLX functions, in a package or a `kernels` repository."""
