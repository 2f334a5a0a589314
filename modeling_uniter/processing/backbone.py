"""A frozen vision model as a grid of patch features, and pooling of that grid over boxes."""

import math

import torch
from PIL import Image
from torch.nn import functional
from torchvision.transforms.functional import normalize, to_tensor
from transformers import AutoImageProcessor, AutoModel


class Backbone:
    """A Transformers vision model that sees the whole photo, squeezed to a square: a crop would shift the boxes."""

    def __init__(self, name: str, revision: str | None, size: int, device: str) -> None:
        self.size, self.device = size, device
        model = AutoModel.from_pretrained(name, revision=revision, dtype=torch.float32, trust_remote_code=False)
        self.model = getattr(model, "vision_model", model).eval().to(device)
        preprocessing = AutoImageProcessor.from_pretrained(name, revision=revision, trust_remote_code=False)
        timm_settings = getattr(preprocessing, "data_config", None)
        self.mean = timm_settings["mean"] if timm_settings else preprocessing.image_mean
        self.std = timm_settings["std"] if timm_settings else preprocessing.image_std
        self.options: dict[str, torch.Tensor] = {}
        if model.config.model_type == "vit_mae":  # it hides and shuffles patches unless told otherwise
            model.config.mask_ratio = 0.0
            patches = (size // model.config.patch_size) ** 2
            self.options["noise"] = torch.arange(patches, dtype=torch.float32, device=device)[None]

    def __call__(self, image: Image.Image) -> tuple[torch.Tensor, torch.Tensor]:
        """The patch grid (rows, columns, D) and one vector for the whole photo (D)."""
        square = image.resize((self.size, self.size), Image.Resampling.BICUBIC)
        pixels = normalize(to_tensor(square), self.mean, self.std)[None].to(self.device)
        states = self.model(pixel_values=pixels, **self.options).last_hidden_state[0].cpu()
        if states.ndim == 3:  # convolutional: D,rows,columns
            return states.permute(1, 2, 0), states.mean((1, 2))
        side = math.isqrt(len(states))
        patches = states[-side * side :]  # class and register tokens come first
        return patches.view(side, side, -1), states[0] if len(states) > len(patches) else patches.mean(0)


def pool_boxes(grid: torch.Tensor, boxes: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
    """K,D: the grid's mean over each pixel box, each cell weighted by the area that it shares with the box."""
    rows = _cell_shares(boxes[:, 1] / size[1], boxes[:, 3] / size[1], grid.shape[0])
    columns = _cell_shares(boxes[:, 0] / size[0], boxes[:, 2] / size[0], grid.shape[1])
    return (rows[:, :, None] * columns[:, None]).flatten(1) @ grid.flatten(0, 1)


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
