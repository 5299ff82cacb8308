"""Finding image files and their labels, as they lie on disk."""
