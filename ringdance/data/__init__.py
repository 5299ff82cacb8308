"""From files on disk to batches: formats, the sample order and augmentation."""
