"""The training loop, and putting a run together for it. Start with `run.py` and `trainer.py`."""
