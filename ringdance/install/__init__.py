"""Building Horovod for the torch that is installed. Imports nothing else of the project."""
