"""The `pixels` extractor, which needs no weights."""

from dataclasses import dataclass

import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

from .extractor_base import CELLS_HELP, Extractor, grid_boxes, setting
from .regions import Regions


@dataclass
class PixelsExtractor(Extractor):
    """Raw pixels of grid cells, each reduced to `patch_size` squared."""

    name = "pixels"
    cells: int = setting(4, CELLS_HELP, least=1)
    patch_size: int = setting(8, "side of the square that a cell is reduced to", least=1)

    def find(self, image: Image.Image) -> Regions:
        return self.describe(image, grid_boxes(image.size, self.cells))

    def describe(self, image: Image.Image, boxes: torch.Tensor) -> Regions:
        patches = []
        for x1, y1, x2, y2 in boxes.tolist():
            x1, y1 = min(x1, image.width - 1), min(y1, image.height - 1)
            crop = (x1, y1, max(x2, x1 + 1), max(y2, y1 + 1))
            patches.append(to_tensor(image.resize((self.patch_size,) * 2, Image.Resampling.BILINEAR, crop)))
        return Regions(torch.stack(patches).flatten(1) * 2 - 1, boxes, image.size)
