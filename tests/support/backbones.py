"""Tiny repositories in the transformers format, and the hub's real ones."""

from pathlib import Path

import huggingface_hub
import pytest
import torch

_TRANSFORMER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_CROPPED = {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}
# Name -> the model's class, its configuration, the processor's class and its options.
KINDS = {
    "dinov2": (
        "Dinov2Model",
        _TRANSFORMER | {"image_size": 48, "patch_size": 8},
        "BitImageProcessor",
        _CROPPED,
    ),
    "vit": (
        "ViTForImageClassification",
        _TRANSFORMER | {"image_size": 32, "patch_size": 8, "intermediate_size": 24},
        "ViTImageProcessor",
        {"size": {"height": 32, "width": 32}},
    ),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2], "layer_type": "basic"},
        "ConvNextImageProcessor",
        {"size": {"shortest_edge": 32}, "crop_pct": 0.8},
    ),
    "convnext": (
        "ConvNextForImageClassification",
        {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 2]},
        "ConvNextImageProcessor",
        {"size": {"shortest_edge": 32}, "crop_pct": 0.8},
    ),
    "swin": (
        "SwinForImageClassification",
        {"image_size": 32, "embed_dim": 8, "depths": [1, 2], "num_heads": [1, 2], "window_size": 4},
        "ViTImageProcessor",
        {"size": {"height": 32, "width": 32}},
    ),
    "clip": (
        "CLIPForImageClassification",
        {
            "vision_config": _TRANSFORMER
            | {"image_size": 32, "patch_size": 8, "intermediate_size": 24}
        },
        "CLIPImageProcessor",
        _CROPPED,
    ),
    "dinov3_vit": (
        "DINOv3ViTModel",
        _TRANSFORMER | {"patch_size": 8, "intermediate_size": 24},
        "ViTImageProcessor",
        {"size": {"height": 32, "width": 32}},
    ),
}


def write_repository(folder, kind="dinov2", seed=0, **changes):
    """As `save_pretrained` writes it. Returns the folder."""
    transformers = pytest.importorskip("transformers")
    network, entries, processor, options = KINDS[kind]
    network = getattr(transformers, network)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = network(network.config_class(**entries | {"initializer_range": 0.2} | changes))
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)
    getattr(transformers, processor)(**options).save_pretrained(folder)
    return Path(folder).absolute()


def from_hub(repository):
    """Returns the value of --weights, or skips the test."""
    pytest.importorskip("transformers")
    try:
        for name in ("config.json", "preprocessor_config.json", "model.safetensors"):
            huggingface_hub.hf_hub_download(repository, name)
    except Exception as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")
    return f"hf:{repository}"
