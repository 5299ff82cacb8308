"""A user's own map-style `Dataset`: finding it, reading its items, and its classes and splits."""
