"""Loading batches of images ahead of the step, by worker processes or DALI."""
