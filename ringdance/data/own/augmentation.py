"""A user's own augmentation of one training image."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from PIL import Image

from ringdance import registry
from ringdance.data.pixels.conversion import ACCEPTED_IMAGES, as_pixels, describe_value
from ringdance.data.pixels.decoding import Pixels
from ringdance.data.seeding import seed_generators
from ringdance.registry import plugins
from ringdance.utils import UserError

_PURPOSE = 1  # A Dataset's own transform has drawn from the same key, with purpose 0.


@dataclass(frozen=True)
class OwnAugmentation:
    """Calls `function` on an RGB PIL image, with the global generators seeded for that view."""

    name: str
    function: Callable[[Image.Image], Any]

    @classmethod
    def named(cls, name: str) -> "OwnAugmentation":
        """Find the augmentation that the setting `augment` names."""
        function = plugins.instantiated(
            registry.AUGMENTATIONS.get(name), f"the augmentation {name}"
        )
        if not callable(function):
            raise UserError(
                f"The augmentation {name} is {describe_value(function)}, and cannot be called.\n"
                "Give one function of a PIL image. torchvision's Compose makes one of a list."
            )
        return cls(name, function)

    def __call__(self, pixels: Pixels, key: int) -> Pixels:
        seed_generators(key, _PURPOSE)
        try:
            result = self.function(Image.fromarray(pixels))
        except Exception as error:
            raise plugins.users_code_failed(f"The augmentation {self.name}", error) from error
        augmented = as_pixels(result)
        if augmented is None:
            raise UserError(
                f"The result of the augmentation {self.name} is {describe_value(result)}.\n"
                f"Return {ACCEPTED_IMAGES}. Leave out ToTensor and Normalize: ringdance does both."
            )
        return augmented
