"""torchvision's VGG. For small images, a single linear layer follows the convolutions."""

from collections import OrderedDict

from torch import nn

_LAYOUTS = {"vgg11": "A", "vgg13": "B", "vgg16": "D", "vgg19": "E"}
NAMES = tuple(name + suffix for name in _LAYOUTS for suffix in ("", "_bn"))


def vgg(name: str, small_stem: bool) -> nn.Module:
    """Build the VGG network of that name."""
    from torchvision.models import get_model
    from torchvision.models.vgg import cfgs, make_layers

    if not small_stem:
        return get_model(name, num_classes=1)
    # Not cut out of the large network, whose hidden layers take seconds to draw.
    features = make_layers(cfgs[_LAYOUTS[name.removesuffix("_bn")]], name.endswith("_bn"))
    for layer in features:
        if isinstance(layer, nn.MaxPool2d):
            layer.ceil_mode = True  # Or five poolings leave nothing of 28 pixels.
        elif isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
            assert layer.bias is not None
            nn.init.zeros_(layer.bias)
    model = nn.Sequential(
        OrderedDict(features=features, avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten())
    )
    # Numbered as in the large network, so that the classifier has one name at both stems.
    model.add_module("classifier", nn.Sequential(OrderedDict({"6": nn.Linear(512, 1)})))
    return model
