"""torchvision's classifiers outside the zoo, as torchvision builds them."""

from typing import Any

from torch import nn

from .image_sizes import ImageSize, sides

# Left out of the network, so that it returns plain logits, and so ignored in weights.
AUXILIARY_HEADS = {"googlenet": ("aux1.", "aux2."), "inception_v3": ("AuxLogits.",)}


def names() -> list[str]:
    """List torchvision's classification networks."""
    import torchvision

    return torchvision.models.list_models(torchvision.models)


def build(name: str, num_classes: int, image_size: ImageSize | None = None) -> nn.Module:
    """Build one of torchvision's networks, without pretrained weights."""
    import torchvision

    options: dict[str, Any] = {}
    if name in AUXILIARY_HEADS:
        # Their published weights expect transform_input, and a state dict does not record it.
        options = {"aux_logits": False, "transform_input": True, "init_weights": True}
    elif image_size and name.startswith("vit_"):
        if not isinstance(image_size, int):
            raise ValueError("torchvision's ViT takes only squares, and timm's takes any shape")
        options = {"image_size": image_size}
    elif image_size and name.startswith("maxvit_"):
        options = {"input_size": sides(image_size)}
    return torchvision.models.get_model(name, num_classes=num_classes, **options)
