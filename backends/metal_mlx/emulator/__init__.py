"""Runs Metal kernels on the host, checking every access. It can tell nothing about speed."""
