"""torchvision's RegNets. The small stem leaves out their first two strides."""

from torch import nn

from .layers import remove_strides

_SIZES = ("400mf", "800mf", "1_6gf", "3_2gf", "8gf", "16gf", "32gf")
NAMES = tuple(f"regnet_{kind}_{size}" for kind in "xy" for size in _SIZES)


def regnet(name: str, small_stem: bool) -> nn.Module:
    """Build the RegNet of that name."""
    import torchvision

    model = torchvision.models.get_model(name, num_classes=1)
    if small_stem:
        remove_strides(model.stem, model.trunk_output.block1)
    return model
