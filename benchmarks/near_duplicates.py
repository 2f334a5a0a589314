"""How far the contamination filter's hash moves under common edits, and how close different photos come.

python benchmarks/near_duplicates.py PHOTOS...
"""

import io
import json
import sys
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from modeling_uniter.data.near_duplicates import BITS, MOST_DIFFERING_BITS, picture_hash
from modeling_uniter.data.photos import open_photos
from modeling_uniter.processing.photo import load_photo

EDITED_PHOTOS = 300


def cropped(share: float) -> Callable[[Image.Image], Image.Image]:
    return lambda image: ImageOps.crop(image, (round(share * image.width), round(share * image.height)))


EDITS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "recompressed": lambda image: image,
    "half size": lambda image: image.reduce(2),
    "squeezed to a square": lambda image: image.resize((224, 224)),
    "30% brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
    "grey": lambda image: image.convert("L"),
    "1% cropped from each side": cropped(0.01),
    "2% cropped from each side": cropped(0.02),
    "5% cropped from each side": cropped(0.05),
    "mirrored": ImageOps.mirror,
}


def edited_hash(content: bytes, edit: Callable[[Image.Image], Image.Image]) -> np.ndarray:
    buffer = io.BytesIO()
    edit(load_photo(content)).save(buffer, "JPEG", quality=50)
    return picture_hash(buffer.getvalue())


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with open_photos(sys.argv[1:]) as readers:
        hashes = np.stack([picture_hash(read()) for read in readers.values()])
        sample = [read() for read in list(readers.values())[:EDITED_PHOTOS]]
    found = {}
    for name, edit in EDITS.items():
        moved = (np.stack([edited_hash(content, edit) for content in sample]) != hashes[: len(sample)]).sum(1)
        found[name] = round(100 * float((moved <= MOST_DIFFERING_BITS).mean()), 1)
    apart = ((BITS - hashes @ hashes.T) / 2)[np.triu_indices(len(hashes), 1)]
    others = {"pairs": len(apart), "matched": int((apart <= MOST_DIFFERING_BITS).sum()), "nearest": int(apart.min())}
    print(json.dumps({"percent_found": found, "different_photos": others}, indent=2))
