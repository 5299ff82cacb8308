"""timm's RandAugment. It draws from the global generators, so it runs as a user's function does."""

from collections.abc import Sequence

from PIL import Image

from ringdance.data.own.augmentation import OwnAugmentation
from ringdance.utils import require


def rand_augment(
    magnitude: int, mean: Sequence[float], interpolation: str, then: OwnAugmentation | None = None
) -> OwnAugmentation:
    """Return two random operations, which fill gaps with the colour `mean`, followed by `then`."""
    require("--rand-augment", "timm", "timm")
    from timm.data.auto_augment import rand_augment_transform
    from torchvision.transforms import Compose

    options = {
        "img_mean": tuple(round(255 * value) for value in mean),
        "interpolation": Image.Resampling[interpolation.upper()],
    }
    transform = rand_augment_transform(f"rand-m{magnitude}-mstd0.5-inc1", options)
    if then:
        return OwnAugmentation(then.name, Compose([transform, then.function]))
    return OwnAugmentation("RandAugment", transform)
