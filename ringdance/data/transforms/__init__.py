"""Augmentation and preprocessing of whole batches, on the device that holds them."""
