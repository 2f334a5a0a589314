"""The regions of one photo: their boxes, and their padding into model inputs."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch.nn.utils.rnn import pad_sequence

from .errors import UserError
from .photo import Size

# Annotation tools round and count pixels inclusively, so published boxes overshoot a little.
BOX_SLACK_PIXELS = 2.0
BOX_SLACK_SHARE = 0.01
LARGEST_SHARE = 1.1
MOST_REGIONS = 4096  # of one photo: attention grows with their square
_OF_EACH_REGION = ("features", "boxes", "class_probs", "scores", "stored_positions", "objects", "attributes")


@dataclass(eq=False)
class Regions:
    """The K regions of one photo. Arrays and lists are converted to tensors.

    Args:
        features: K,D.
        boxes: K,4 as x1, y1, x2, y2 in the pixels of the upright photo.
        size: That photo's (width, height).
        class_probs: K,C detector probabilities, background first.
        scores: K detector confidences.
        extractor: Settings of the extractor that made the features, when known.
        stored_positions: K,7 to use instead of deriving them from the boxes. The original's databases round each
            value on its own, so deriving them would not give the same input.
        objects: K names that the detector gives the regions.
        attributes: K attributes that it gives them.
    """

    features: torch.Tensor
    boxes: torch.Tensor
    size: Size
    class_probs: torch.Tensor | None = None
    scores: torch.Tensor | None = None
    extractor: Mapping[str, object] | None = None
    stored_positions: torch.Tensor | None = None
    objects: list[str] | None = None
    attributes: list[str] | None = None

    def __post_init__(self) -> None:
        self.features = torch.as_tensor(self.features)
        self.boxes = torch.as_tensor(self.boxes, dtype=torch.float32)
        if self.features.ndim != 2 or self.boxes.shape != (len(self.features), 4):
            raise UserError(
                f"Regions need features of shape (K, D) and boxes of shape (K, 4), "
                f"not {tuple(self.features.shape)} and {tuple(self.boxes.shape)}."
            )
        if len(self.size) != 2 or min(self.size) < 1:
            raise UserError(f"`size` must be the photo's (width, height) in pixels, not {self.size}.")
        self.size = (int(self.size[0]), int(self.size[1]))
        for name, dimensions in (("class_probs", 2), ("scores", 1), ("stored_positions", 2)):
            if getattr(self, name) is not None:
                values = torch.as_tensor(getattr(self, name))
                if values.ndim != dimensions or len(values) != len(self):
                    raise UserError(f"`{name}` has shape {tuple(values.shape)}, but there are {len(self)} regions.")
                setattr(self, name, values)

    def __len__(self) -> int:
        return len(self.features)

    @property
    def positions(self) -> torch.Tensor:
        """K,7: x1, y1, x2, y2, w, h and w·h as shares of the photo."""
        if self.stored_positions is not None:
            return self.stored_positions
        corners = self.boxes / self.boxes.new_tensor(self.size * 2)
        sides = corners[:, 2:] - corners[:, :2]
        return torch.cat([corners, sides, sides.prod(1, keepdim=True)], dim=1)

    def first(self, count: int) -> "Regions":
        """At most `count` regions. Extractors put the whole photo, and then the most confident boxes, first."""
        parts = {name: getattr(self, name) for name in _OF_EACH_REGION}
        return replace(self, **{name: part[:count] for name, part in parts.items() if part is not None})

    def check(self, name: str) -> None:
        """For regions that come in from a user. Those read back from a store need only `check_finite`."""
        self.check_finite(name)
        if self.stored_positions is None:
            require_pixel_boxes(self.boxes.tolist(), self.size, name)

    def check_finite(self, name: str) -> None:
        for field in ("features", "boxes", "class_probs"):
            values = getattr(self, field)
            # The extremes show any NaN or infinity, in a fraction of the time that testing each value takes.
            if values is not None and values.numel() and not all(map(math.isfinite, values.detach().aminmax())):
                raise UserError(f"The {field} of {name} contain NaN or infinite values. Extract that photo again.")


def require_pixel_boxes(boxes: Sequence[Sequence[float]], size: Size, where: str = "") -> None:
    """The one check of boxes, by whichever route they come. `where` names their photo or row."""

    def refusal(box: Sequence[float], fault: str) -> UserError:
        return UserError(
            f"{where and f'{where}: '}Box {[round(edge, 2) for edge in box]} {fault}. "
            f"Give x1, y1, x2, y2 in the pixels of the upright photo, which is after any EXIF rotation."
        )

    width, height = size
    across, down = (max(side * BOX_SLACK_SHARE, BOX_SLACK_PIXELS) for side in size)
    if 0 < max(map(max, boxes), default=0) <= LARGEST_SHARE and max(size) > BOX_SLACK_PIXELS:
        fault = f"lies in the first pixel: it seems to be in shares (0–1) of its {width}×{height} photo"
        raise refusal(max(boxes, key=max), fault)
    for box in boxes:
        x1, y1, x2, y2 = box
        if x2 < x1 or y2 < y1:
            raise refusal(box, "ends before it starts, as x, y, width, height may")
        if not (-across <= x1 <= x2 <= width + across and -down <= y1 <= y2 <= height + down):
            raise refusal(box, f"lies outside its {width}×{height} photo")


def checked_boxes(boxes: object, size: Size, where: str = "") -> torch.Tensor:
    """A user's boxes, in any kind of list or array, as a K,4 tensor clipped to the photo."""
    try:
        corners = torch.as_tensor(boxes, dtype=torch.float32, device="cpu")
    except (TypeError, ValueError):
        corners = torch.empty(0)
    if corners.ndim != 2 or corners.shape[1] != 4 or not 0 < len(corners) <= MOST_REGIONS:
        wanted = f"a list of 1 to {MOST_REGIONS:,} of [x1, y1, x2, y2] in pixels"
        raise UserError(f"{where and f'{where}: '}Boxes must be {wanted}, not {reprlib.repr(boxes)}.")
    require_pixel_boxes(corners.tolist(), size, where)
    return corners.clamp(min=0).minimum(corners.new_tensor(size * 2))


def grid_boxes(size: Size, cells: int) -> torch.Tensor:
    """The cells × cells boxes that tile a photo, row by row."""
    if cells**2 > MOST_REGIONS:
        raise UserError(f"{cells} × {cells} cells are more than the {MOST_REGIONS:,} regions that a photo takes.")
    corners = [[x, y, x + 1, y + 1] for y in range(cells) for x in range(cells)]
    return torch.tensor(corners) * torch.tensor(size * 2) / cells


def box_shares(boxes: torch.Tensor, size: Size, rows: int, columns: int) -> torch.Tensor:
    """K,rows·columns: the share of each pixel box that lies in each cell of a grid."""
    down = _cell_shares(boxes[:, 1] / size[1], boxes[:, 3] / size[1], rows)
    across = _cell_shares(boxes[:, 0] / size[0], boxes[:, 2] / size[0], columns)
    return (down[:, :, None] * across[:, None]).flatten(1)


def _cell_shares(start: torch.Tensor, end: torch.Tensor, cells: int) -> torch.Tensor:
    sliver = 1e-3  # gives a box without width the cell that it stands in
    start = (start * cells).clamp(max=cells - sliver)[:, None]
    end = torch.maximum(end[:, None] * cells, start + sliver)
    edges = torch.arange(cells)
    overlap = (torch.minimum(end, edges + 1) - torch.maximum(start, edges)).clamp(min=0)
    return overlap / overlap.sum(1, keepdim=True)


def pad_regions(batch: Sequence[Regions], classes: bool = False) -> dict[str, torch.Tensor]:
    """The model's region inputs for a batch of photos. Its `region_classes` are zeros for a photo that has none."""
    real = [torch.ones(len(regions), dtype=torch.long) for regions in batch]
    inputs = {
        "region_features": pad_sequence([regions.features for regions in batch], batch_first=True).float(),
        "region_positions": pad_sequence([regions.positions for regions in batch], batch_first=True),
        "region_mask": pad_sequence(real, batch_first=True),
    }
    if classes:
        width = max(0 if one.class_probs is None else one.class_probs.shape[1] for one in batch)
        probs = [torch.zeros(len(one), width) if one.class_probs is None else one.class_probs for one in batch]
        inputs["region_classes"] = pad_sequence([one.float() for one in probs], batch_first=True)
    return inputs
