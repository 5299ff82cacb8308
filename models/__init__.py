"""The zoo: one registry, one file per family. Imports nothing else of the project."""

from models.registry import ZOO, Architecture, create_model, stem_for
from models.weights import load_weights
from models.whitening import initialise_from_data

__all__ = [
    "ZOO",
    "Architecture",
    "create_model",
    "initialise_from_data",
    "load_weights",
    "stem_for",
]
