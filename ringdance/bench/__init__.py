"""Timing a user's own model, data and cluster: the work behind `ringdance bench`."""
