"""Plain PyTorch as a task."""
