"""A whole model with kernels put in: is it right, is it faster, and which kernels stay."""
