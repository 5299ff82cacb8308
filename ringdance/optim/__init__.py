"""Optimizers, the learning rate's schedule and the moving average. They know nothing of ranks."""
