"""Prepares a photograph as `timm/resnet18.a1_in1k` expects it."""

import numpy as np
import skimage.data
from PIL import Image, ImageOps

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def load(path=None):
    """Returns (1, 3, 288, 288). The default is scikit-image's cat (Stefan van der Walt, CC0)."""
    image = Image.open(path) if path else Image.fromarray(skimage.data.chelsea())
    image = ImageOps.exif_transpose(image).convert("RGB")
    pixels = np.asarray(ImageOps.fit(image, (288, 288), Image.Resampling.BICUBIC)) / 255
    return ((pixels - MEAN) / DEVIATION).transpose(2, 0, 1)[None].astype(np.float32)
