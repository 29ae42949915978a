"""Runs inside an export, from a copy. It imports only what an export can carry."""
