"""The features of a frozen backbone: computing them, keeping them, and fitting a classifier."""
