"""KernelBench: its problems as custom tasks, and its form of solution, in and out."""
