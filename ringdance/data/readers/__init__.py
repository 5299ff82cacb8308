"""From what a user names as data to images in memory or a list of files."""
