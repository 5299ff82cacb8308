"""Train image classifiers on one device or on a cluster, with Horovod."""

__version__ = "0.1.0"
