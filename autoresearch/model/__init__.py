"""A whole model as a list of workloads: what it computes, how often, and on which weights."""
