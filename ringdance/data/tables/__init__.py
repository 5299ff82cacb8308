"""Tables that give images their labels, splits and groups."""
