"""One folder a backend."""
