"""The zoo: one registry, one file per family. Imports nothing else of the project."""

from . import hub, timm_models, torchvision_models, transformers_models
from .blocks import blocks_of, depths_from_output, is_transformer, last_layers
from .checkpoint_layouts import has_earlier_sync_norms
from .classifier import BLOCK_ROWS, ProjectedClassifier, draw_block, fill_classifier
from .counting import count
from .custom import logits_of, use_channels_last
from .custom_trial import Inputs
from .drop_path import add_drop_path
from .errors import CustomCodeError, ModelError, first_line
from .fitting import apply_weights, fit_weights
from .freezing import freeze_all_but, freeze_unused, leaves_of
from .ghost_norm import GhostBatchNorm2d, ghost_groups, is_usual_norm, use_ghost_norms
from .pretrained import pretrained_weights
from .registry import (
    ZOO,
    Architecture,
    architecture,
    create_meta_model,
    create_model,
    custom_networks,
    is_built_in,
    stem_for,
)
from .sources import is_checkpoint_file, read_weights
from .timm_models import is_norm_with_activation
from .transformers_models import short_name
from .weights import Weights, load_weights, mismatches
from .whitening import PatchWhitening, initialise_from_data

__all__ = [
    "BLOCK_ROWS",
    "ZOO",
    "Architecture",
    "CustomCodeError",
    "GhostBatchNorm2d",
    "Inputs",
    "ModelError",
    "PatchWhitening",
    "ProjectedClassifier",
    "Weights",
    "add_drop_path",
    "apply_weights",
    "architecture",
    "blocks_of",
    "count",
    "create_meta_model",
    "create_model",
    "custom_networks",
    "depths_from_output",
    "draw_block",
    "fill_classifier",
    "first_line",
    "fit_weights",
    "freeze_all_but",
    "freeze_unused",
    "ghost_groups",
    "has_earlier_sync_norms",
    "hub",
    "initialise_from_data",
    "is_built_in",
    "is_checkpoint_file",
    "is_norm_with_activation",
    "is_transformer",
    "is_usual_norm",
    "last_layers",
    "leaves_of",
    "load_weights",
    "logits_of",
    "mismatches",
    "pretrained_weights",
    "read_weights",
    "short_name",
    "stem_for",
    "timm_models",
    "torchvision_models",
    "transformers_models",
    "use_channels_last",
    "use_ghost_norms",
]
