"""A frozen vision model as a grid of patch features, and pooling of that grid over boxes."""

import os

import torch
from PIL import Image
from torch.nn import functional
from torchvision.transforms.functional import normalize, to_tensor
from transformers import PreTrainedConfig

from .errors import UserError
from .model_names import BackboneName, model_folder
from .ofa_encoder import LARGEST_SIDE, MARK, OfaEncoder
from .patch_encoders import GridAndWhole, PatchEncoder, PlainVit, TransformersEncoder
from .photo import Size
from .regions import MOST_REGIONS
from .weights_file import read_weights, weights_file


def model_type(model: str, revision: str | None = None) -> str | None:
    """None for a bare file of weights."""
    if os.path.isfile(model):
        return None
    return PreTrainedConfig.get_config_dict(model_folder(model, revision))[0].get("model_type", "")


def open_encoder(name: BackboneName, revision: str | None, size: int) -> PatchEncoder:
    kind = model_type(name.model, revision)
    if kind == "uniter":
        raise UserError(f"{name.model} is a UNITER checkpoint, which has no patches. It takes the two box probes only.")
    if kind not in (None, "ofa"):
        return TransformersEncoder(name.model, revision, size, name.untrained)
    if name.untrained:
        raise UserError(f"Only a Transformers or timm model can be built untrained, and {name.model} is neither.")
    state = read_weights(file := weights_file(name.model, revision), name.model)
    if any(f"{prefix}cls_token" in state for prefix in PlainVit.PREFIXES):
        return PlainVit(state)
    if MARK not in state:
        raise UserError(f"{file} holds neither OFA nor a ViT of MoCo v3 or MAE. Give other models by their folder.")
    if size > LARGEST_SIDE:
        raise UserError(f"OFA has positions for up to {LARGEST_SIDE} pixels, not {size}. Lower --backbone-size.")
    return OfaEncoder(state)


class Backbone:
    """A vision model that sees the whole photo, squeezed to a square: a crop would shift the boxes."""

    def __init__(self, name: str, revision: str | None, size: int, device: str) -> None:
        self.name, self.size, self.device = BackboneName.parse(name), size, device
        self.model = open_encoder(self.name, revision, size).eval().requires_grad_(False).to(device)

    def __call__(self, image: Image.Image) -> GridAndWhole:
        """The patch grid (rows, columns, D) and one vector for the whole photo (D)."""
        square = image.resize((self.size, self.size), Image.Resampling.BICUBIC)
        pixels = normalize(to_tensor(square), self.model.mean, self.model.std)[None].to(self.device)
        grid, whole = self.model(pixels, self.name.layer)
        return grid.float().cpu(), whole.float().cpu()


def grid_boxes(size: Size, cells: int) -> torch.Tensor:
    """The cells × cells boxes that tile a photo, row by row."""
    if cells**2 > MOST_REGIONS:
        raise UserError(f"{cells} × {cells} cells are more than the {MOST_REGIONS:,} regions that a photo takes.")
    corners = [[x, y, x + 1, y + 1] for y in range(cells) for x in range(cells)]
    return torch.tensor(corners) * torch.tensor(size * 2) / cells


def pool_boxes(grid: torch.Tensor, boxes: torch.Tensor, size: Size) -> torch.Tensor:
    """K,D: the grid's mean over each pixel box, each cell weighted by the area that it shares with the box."""
    return box_shares(boxes, size, *grid.shape[:2]) @ grid.flatten(0, 1)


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


def unit_scale(features: torch.Tensor) -> torch.Tensor:
    """Zero mean and unit variance per region, so that loss weights and float16 suit every backbone."""
    return functional.layer_norm(features, features.shape[-1:])
