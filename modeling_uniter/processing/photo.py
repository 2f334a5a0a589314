"""Any form of a picture to an upright RGB image."""

import io
import os
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from .errors import UserError


def load_photo(photo: Any) -> Image.Image:
    """Read a path, encoded bytes, a PIL image or an array (H,W, H,W,C or C,H,W; floats in 0–1 or integers)."""
    if isinstance(photo, str | os.PathLike | bytes):
        with Image.open(io.BytesIO(photo) if isinstance(photo, bytes) else photo) as opened:
            return _upright_rgb(opened)
    if isinstance(photo, np.ndarray | torch.Tensor):
        return _upright_rgb(_from_array(np.asarray(photo.cpu() if isinstance(photo, torch.Tensor) else photo)))
    if isinstance(photo, Image.Image):
        return _upright_rgb(photo)
    raise UserError(f"A photo must be a path, a PIL image or an array, not a {type(photo).__name__}.")


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim not in (2, 3) or not array.size or (array.ndim == 3 and array.shape[2] > 4):
        raise UserError(f"An array of shape {array.shape} is not one picture.")
    return Image.fromarray(_to_bytes(array))


def _to_bytes(array: np.ndarray) -> np.ndarray:
    if not 0 <= array.min() <= array.max() <= 65535:
        raise UserError("Pixel values must be in 0–1, 0–255 or 0–65535: pass the picture before normalisation.")
    if array.dtype.kind in "fb" and array.max() <= 1:
        return (array * 255.0).round().astype(np.uint8)
    if (array.dtype.kind == "u" and array.itemsize == 2) or array.max() > 255:
        return (array / 257.0).round().astype(np.uint8)
    return array.round().astype(np.uint8)


def _upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow would clip deep grey to white
        image = Image.fromarray(_to_bytes(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
