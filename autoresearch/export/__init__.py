"""Turns a winner into something that a user can take away."""
