"""Metal kernels through MLX on Apple Silicon, and checked in an emulator elsewhere."""
