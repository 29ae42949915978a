"""Whole models: mlx-lm's, and any other `mlx.nn.Module`."""
