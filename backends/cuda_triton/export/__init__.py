"""Winners as `torch.library` operations, in a package or a `kernels` repository."""
