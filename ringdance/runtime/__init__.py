"""The process around a run: joining the ranks, devices, precision, signals, stalls and failures."""
