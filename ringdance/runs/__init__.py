"""A run on disk: its folder, checkpoint files, records and loggers. It has no collectives."""
