"""ringdance's own losses and metrics. Each is one file, and one line in `ringdance.registry`."""
