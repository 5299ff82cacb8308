"""The zoo: one registry, one file per family. Imports nothing else of the project."""

from models.errors import ModelError
from models.fitting import apply_weights, fit_weights
from models.pretrained import pretrained_weights
from models.registry import ZOO, Architecture, architecture, create_model, stem_for
from models.sources import read_weights
from models.weights import Weights, load_weights
from models.whitening import initialise_from_data

__all__ = [
    "ZOO",
    "Architecture",
    "ModelError",
    "Weights",
    "apply_weights",
    "architecture",
    "create_model",
    "fit_weights",
    "initialise_from_data",
    "load_weights",
    "pretrained_weights",
    "read_weights",
    "stem_for",
]
