"""Decides what is correct and what is faster, once for every backend."""
