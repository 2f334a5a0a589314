"""Telling that two pictures are one photo, despite resizing, recompression or a change of brightness."""

import numpy as np
from PIL import Image
from scipy.fft import dctn

from ..processing.photo import read_photo

THUMBNAIL, FREQUENCIES = 64, 16
BITS = FREQUENCIES**2
MOST_DIFFERING_BITS = 48  # unrelated photos differ in about half of the bits


def picture_hash(content: bytes) -> np.ndarray:
    """±1 for each low spatial frequency: is it above their median?"""
    grey = read_photo(content).image.convert("L").resize((THUMBNAIL, THUMBNAIL), Image.Resampling.LANCZOS)
    spectrum = dctn(np.asarray(grey, np.float64), norm="ortho")[:FREQUENCIES, :FREQUENCIES].ravel().round(6)
    return np.where(spectrum > np.median(spectrum), 1, -1).astype(np.float32)


def have_near_duplicate(hashes: np.ndarray, known: np.ndarray) -> np.ndarray:
    """For each row of `hashes`, whether some row of `known` is the same photo."""
    return (hashes @ known.T >= BITS - 2 * MOST_DIFFERING_BITS).any(1)
