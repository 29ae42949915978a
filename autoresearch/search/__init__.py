"""The loop, and the tuner that proposes to it."""
