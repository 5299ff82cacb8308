"""Finding wrong labels, duplicates and leaks in a data set, by its features."""
