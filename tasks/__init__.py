"""One file a task, written once for all backends."""
