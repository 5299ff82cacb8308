"""Pictures as values from 0 to 1, from which tests make files of any depth."""

import io

import numpy as np
import tifffile

GREY = np.tile(np.linspace(0, 1, 64), (40, 1))
COLOURS = np.dstack([GREY, np.tile(np.linspace(0, 1, 40), (64, 1)).T, 1 - GREY])


def tiff(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()
