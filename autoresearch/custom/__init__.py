"""A task from the user's own file: written as ours are, or plain code with example inputs."""
