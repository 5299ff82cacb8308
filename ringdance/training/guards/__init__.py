"""Skipping the steps whose gradient is not finite, on the host or on a GPU."""
