"""A starter's index of any size, whose entries are variants of real photos' regions."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch.nn import functional

from modeling_uniter import Regions, RegionStore, build_index
from modeling_uniter.data.store import CATALOG_SCHEMA, RegionSource
from modeling_uniter.search.index_files import MANIFEST

DROPPED, SHIFT, DOUBT = 0.15, 0.06, 0.7  # the share of boxes; of the photo's side; in the detector's log-odds
# Shares of the difference between two other photos, which moves all looks, and two other regions, which moves one.
SCENE_NOISE, REGION_NOISE = 0.35, 0.2


class Variants(RegionSource):
    """Half are mirrored. Boxes are dropped and shifted, and the detector's confidence and the looks are under noise."""

    name = "variants"

    def __init__(self, real: RegionStore, count: int) -> None:
        self.photos, self.count, self.extractor = list(real.values()), count, real.extractor
        self.feature_size, self.num_classes, self.class_names = real.feature_size, real.num_classes, real.class_names
        self.wholes = torch.stack([photo.features[0] for photo in self.photos]).float()
        self.regions = torch.cat([photo.features[1:] for photo in self.photos])

    def read_catalog(self) -> pa.Table:
        same = {"width": 1, "height": 1, "num_regions": 1, "annotated": False, "has_class_probs": True}  # go unread
        keys = [f"{row}.jpg" for row in range(self.count)]
        return pa.table({"key": keys} | {name: [cell] * self.count for name, cell in same.items()}, CATALOG_SCHEMA)

    def photo_digests(self, rows: np.ndarray) -> pa.Array:
        return pa.array([f"{row:032x}" for row in rows.tolist()])

    def read_row(self, row: int, class_probs: bool = True) -> Regions:
        photo, rng = self.photos[row % len(self.photos)], np.random.default_rng(row)
        assert photo.class_probs is not None and photo.objects is not None
        is_box = photo.class_probs[:, 0].numpy() < 1
        kept = np.flatnonzero(~is_box | (rng.random(len(photo)) > DROPPED))
        is_box, probs, size = is_box[kept, None], photo.class_probs.float().numpy()[kept], np.tile(photo.size, 2)
        boxes = photo.boxes.numpy()[kept] / size + is_box * np.tile(rng.normal(0, SHIFT, (len(kept), 2)), 2)
        boxes = np.clip([1, 0, 1, 0] + [-1, 1, -1, 1] * boxes[:, [2, 1, 0, 3]] if rng.random() < 0.5 else boxes, 0, 1)
        probs[:, 0] *= np.exp(rng.normal(0, DOUBT, len(kept)))
        probs /= probs.sum(1, keepdims=True)
        scene = self.wholes[rng.integers(len(self.wholes), size=2)].diff(dim=0)
        own = self.regions[rng.integers(len(self.regions), size=(2, len(kept)))].float().diff(dim=0)[0]
        looks = functional.normalize(photo.features[kept] + SCENE_NOISE * scene + REGION_NOISE * own)
        names = [photo.objects[place] for place in kept]
        features, scores = (looks * self.feature_size**0.5).half(), probs[:, 1:].max(1)
        return Regions(features, boxes * size, photo.size, probs.astype(np.half), scores, self.extractor, objects=names)


def synthetic_index(real: RegionStore, count: int, path: Path) -> Path:
    """One that is there already is taken as it is."""
    return path if (path / MANIFEST).exists() else build_index(output_dir=path, regions=Variants(real, count)).path
