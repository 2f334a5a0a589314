"""The regions of the photos that were extracted lately. Several models may share them."""

from pathlib import Path

import numpy as np
import torch
from cachetools import LRUCache

from ..processing.photo import held_bytes, read_photo
from ..processing.processing_uniter import UniterProcessor
from ..processing.regions import Regions
from ..runtime.identity import digest

KEPT_PHOTOS = 512


class RecentPhotos:
    def __init__(self) -> None:
        self._regions = LRUCache[str, Regions](KEPT_PHOTOS)

    def regions(
        self, processor: UniterProcessor, device: torch.device, photo: object, name: str, boxes: object = None
    ) -> Regions:
        """A photo is known by its content, so one that has changed is extracted again."""
        if (encoded := photo.read_bytes() if isinstance(photo, Path) else held_bytes(photo)) is not None:
            photo, content = encoded, np.frombuffer(encoded, np.uint8)
        else:
            content = np.asarray((photo := read_photo(photo, name)).image)
        given = None if boxes is None else np.asarray(boxes, object).tolist()
        if (key := digest(content, content.shape, given, processor.extractor)) not in self._regions:
            self._regions[key] = processor.get_extractor(device)(read_photo(photo, name), boxes)
        return self._regions[key]
