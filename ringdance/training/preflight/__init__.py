"""Checks of a run's settings, its optimizer and its need for memory, before anything is written."""
