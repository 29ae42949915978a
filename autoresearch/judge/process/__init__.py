"""The child processes: starting, containing, talking to and ending them."""
