"""From the bytes of an image file to the pixels of one view. Nothing here imports torch."""
