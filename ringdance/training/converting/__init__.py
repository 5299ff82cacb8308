"""Replacing a network's layers and compiling it, each checked against the plain network."""
