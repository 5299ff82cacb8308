"""The training loop, and putting a run together for it. `job.train` is the way in."""
