"""Photos to regions, each extracted once however many questions it is asked."""

import hashlib
import os
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from ..data.columns import embedded_picture
from ..data.keys import missing_image_advice
from ..data.photos import image_key
from ..data.store import RegionSource
from ..processing.photo import load_photo
from ..processing.processing_uniter import UniterProcessor
from ..processing.regions import Regions
from ..runtime.errors import UserError

KEPT_PHOTOS = 512


class PhotoCache:
    def __init__(self, processor: UniterProcessor) -> None:
        self.processor = processor
        self._kept: OrderedDict[Hashable, Regions] = OrderedDict()

    def regions(self, photo: Any, boxes: Any = None, store: RegionSource | None = None) -> Regions:
        """With a store, a name is one of its keys."""
        is_name = isinstance(photo, str | os.PathLike)
        if isinstance(photo, Regions) or (is_name and store is not None):
            if boxes is not None:
                raise UserError("`boxes` need the photo itself: the features of stored regions are already fixed.")
            return photo if store is None or not is_name else _stored(store, image_key(str(photo)))
        if is_name:
            status = os.stat(photo)
            content: Hashable = (os.path.abspath(photo), status.st_mtime_ns, status.st_size)
        else:
            photo = load_photo(embedded_picture(photo) if isinstance(photo, Mapping) else photo)
            content = (photo.size, hashlib.sha256(photo.tobytes()).digest())
        key = (content, None if boxes is None else repr(np.asarray(boxes, object).tolist()))
        if key not in self._kept:
            self._kept[key] = self.processor.get_extractor()(photo, boxes)
            if len(self._kept) > KEPT_PHOTOS:
                self._kept.popitem(last=False)
        self._kept.move_to_end(key)
        return self._kept[key]


def _stored(store: RegionSource, key: str) -> Regions:
    if key not in store:
        raise UserError(f"{store.name} has no image '{key}'. {missing_image_advice(key, store)}")
    return store[key]
