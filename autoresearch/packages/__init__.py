"""Winners as a pip package or a `kernels` repository, with their own test and benchmark."""
