"""Putting a trained model to work: labelling pictures, and exporting it."""
