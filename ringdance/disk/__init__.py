"""What every command needs of the file system: safe paths, bounded reads, whole results."""
