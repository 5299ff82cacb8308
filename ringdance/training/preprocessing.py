"""How a new run turns pictures into its network's inputs."""

from ringdance.config.settings import Settings
from ringdance.data.splits import Data
from ringdance.data.transforms.augment import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from ringdance.training import own_data


def preprocessing_of(settings: Settings, data: Data | None = None) -> Preprocessing:
    """Return the steps that the settings ask for, with the statistics of `data` if it has any."""
    if data and data.tensor_shape:
        return own_data.tensor_preprocessing(settings, data.tensor_shape)
    mean, std = (data and data.statistics) or (IMAGENET_MEAN, IMAGENET_STD)
    return Preprocessing(
        settings.image_size,
        settings.mean or mean,
        settings.std or std,
        settings.val_resize,
        settings.interpolation,
        settings.exif_rotation,
        resize_mode=settings.resize_mode,
        image_width=settings.image_width,
        pixel_range=settings.pixel_range,
    )
