"""A first kernel for a function of PyTorch: the Triton that torch.compile writes, made plain."""


class Untranslatable(Exception):
    """No kernel file can be made that is known to do what the function does. Says why."""
