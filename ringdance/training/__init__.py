"""Settings, the one loop, and what surrounds it. `run.run` is the way in."""
