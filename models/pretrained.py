"""The weights that torchvision or timm publishes for a network, through their own caches."""

import re
from pathlib import Path

import torch

from . import resnet, timm_models, timm_settings, torchvision_models, transformers_models
from .checkpoint_layouts import weights_in
from .errors import ModelError, first_line
from .registry import architecture
from .weight_files import read_file
from .weights import Weights


def pretrained_weights(name: str) -> Weights:
    """torchvision's default weights, or timm's for `timm:<name>`, with their preprocessing."""
    if architecture(name).custom:
        raise ModelError(
            f"{name} is your own network, so it has no published weights for --pretrained, which "
            "a recipe may set.\nAdd --no-pretrained (in Python, pretrained=False), and load its "
            "weights in your own code or with --weights."
        )
    if name.startswith(timm_models.PREFIX):
        return _from_timm(name)
    if transformers_models.is_name(name):
        raise ModelError(
            f"{name} names no published weights.\nGive --weights hf:OWNER/NAME in place of -a, "
            "or add --no-pretrained."
        )
    if name not in torchvision_models.names():
        raise ModelError(
            f"torchvision publishes no weights for {name}.\nUse {_other_source(name)}."
        )
    return _from_torchvision(name)


def _other_source(name: str) -> str:
    timm_names = {ours: theirs for theirs, ours in timm_models.IN_THE_ZOO.items()}
    if name in resnet.NAMES:
        return f"--weights hf:timm/{name}.a1_in1k"
    if name in timm_names:
        return f"--weights hf:timm/{timm_names[name]}.TAG, with a tag from huggingface.co/timm"
    return "--weights FILE, or another network with --weights hf:timm/REPOSITORY"


def _from_torchvision(name: str) -> Weights:
    import torchvision

    published = torchvision.models.get_model_weights(name).DEFAULT
    path = Path(torch.hub.get_dir(), "checkpoints", published.url.rpartition("/")[2])
    checksum = re.search(r"-([0-9a-f]+)\.", path.name)
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(published.url, str(path), checksum and checksum[1])
    except Exception as error:  # From urllib, http.client, the disk or the checksum.
        raise ModelError(
            f"{published.url} cannot be downloaded: {first_line(error)}.\n"
            f"Put that file into {path.parent}, or use {_other_source(name)}."
        ) from error
    transform = published.transforms()
    preprocessing = {
        "image_size": transform.crop_size[0],
        "resize": transform.resize_size[0],
        "interpolation": transform.interpolation.value,
        "mean": list(transform.mean),
        "std": list(transform.std),
    }
    state = weights_in(read_file(path), str(path)).state
    return Weights(f"torchvision's {published}", state, name, "large", None, preprocessing)


def _from_timm(name: str) -> Weights:
    timm, timm_name = timm_models.library(), name.removeprefix(timm_models.PREFIX)
    config = timm.get_pretrained_cfg(timm_name)
    if not (config and config.has_weights):
        raise ModelError(f"timm publishes no weights for {timm_name}.\nUse --weights FILE.")
    try:
        # Through timm, since it converts the files that others published for its networks.
        with torch.random.fork_rng(devices=[]):
            model = timm.create_model(timm_name, pretrained=True)
    except Exception as error:
        raise ModelError(
            f"timm's weights for {timm_name} cannot be fetched: {first_line(error)}.\n"
            "Check the network and HF_HUB_OFFLINE, or give --weights a downloaded copy."
        ) from error
    source = f"timm's {timm_name.partition('.')[0]}.{config.tag}".removesuffix(".None")
    preprocessing = timm_settings.preprocessing(model.pretrained_cfg)
    return Weights(source, dict(model.state_dict()), name, "large", None, preprocessing)
