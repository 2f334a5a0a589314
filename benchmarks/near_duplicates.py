"""Which edited copies a split and the contamination filter recognise, and how many different photos they join.

python benchmarks/near_duplicates.py PHOTOS...
"""

import io
import json
import sys
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from modeling_uniter.data.digests import as_thumbnails, copy_groups, have_near_duplicate, traits_of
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


def edited(content: bytes, edit: Callable[[Image.Image], Image.Image]) -> bytes:
    buffer = io.BytesIO()
    edit(load_photo(content)).save(buffer, "JPEG", quality=50)
    return buffer.getvalue()


def percent_found(originals: np.ndarray, copies: np.ndarray) -> dict[str, float]:
    both = np.concatenate([originals, copies])
    found = {"split": np.equal(*np.split(copy_groups(len(both), both.__getitem__), 2))}
    found["filter"] = have_near_duplicate(copies, originals)
    return {name: round(100 * float(its.mean()), 1) for name, its in found.items()}


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with open_photos(sys.argv[1:]) as readers:
        photos = as_thumbnails(traits_of(read()).thumbnail for read in readers.values())
        sample = [read() for read in list(readers.values())[:EDITED_PHOTOS]]
    found = {}
    for name, edit in EDITS.items():
        copies = as_thumbnails(traits_of(edited(content, edit)).thumbnail for content in sample)
        found[name] = percent_found(photos[: len(sample)], copies)
    joined = {
        "by a split": len(photos) - len(set(copy_groups(len(photos), photos.__getitem__))),
        "by the filter, of one half against the other": int(have_near_duplicate(photos[::2], photos[1::2]).sum()),
    }
    print(json.dumps({"photos": len(photos), "percent_found": found, "joined": joined}, indent=2))
