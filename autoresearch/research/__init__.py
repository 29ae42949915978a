"""A language model as the author of new kernels: prompts, replies, transport and money."""
