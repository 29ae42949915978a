"""Plain MLX as a task."""
