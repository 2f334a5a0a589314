"""The two segmentation heads. Each takes patch grids, B,rows,columns,D, and is built from a sample of patches."""

import torch
from torch import nn
from torch.nn import functional
from torchvision.models.convnext import LayerNorm2d
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead, FastRCNNPredictor
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.mask_rcnn import MaskRCNN, MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import MultiScaleRoIAlign

from .probe import Standardise

STRIDE = 16
LEVELS = ["4", "8", "16", "32"]
ANCHOR_SHARES = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)  # of the side; ViTDet's sizes assume 1024 pixels
VITDET_WIDTH, SEGMENTER_WIDTH = 256, 768
SPARSE_STEP = 4  # pixels; it divides STRIDE

Tensors = dict[str, torch.Tensor]


class MaskTransformer(nn.Module):
    """Segmenter's decoder (Strudel et al., 2021), after a linear layer that gives every backbone the same width.

    A narrower head than Segmenter's takes its loss on a randomly shifted lattice of pixels. On average that is the same
    loss, and upsampling every class to every pixel would cost several times as much as the head.
    """

    def __init__(self, sample: torch.Tensor, width: int, classes: int) -> None:
        super().__init__()
        self.match = nn.Sequential(Standardise(sample), nn.Linear(sample.shape[1], width))
        self.step = SPARSE_STEP if width < SEGMENTER_WIDTH else 1
        self.class_vectors = nn.Parameter(torch.empty(classes, width))
        heads = width // 64 if width % 64 == 0 else 1
        blocks = (
            nn.TransformerEncoderLayer(width, heads, 4 * width, 0.1, "gelu", batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(width))
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                nn.init.trunc_normal_(weight, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(weight)
        self.for_patches, self.for_classes = (nn.Parameter(torch.randn(width, width) * width**-0.5) for _ in range(2))
        self.across_classes = nn.LayerNorm(classes)

    def _patch_logits(self, grids: torch.Tensor) -> torch.Tensor:
        tokens = torch.cat([self.match(grids.flatten(1, 2)), self.class_vectors.expand(len(grids), -1, -1)], 1)
        patches, classes = self.blocks(tokens).tensor_split([-len(self.class_vectors)], 1)
        patches, classes = (
            functional.normalize(part, dim=2) for part in (patches @ self.for_patches, classes @ self.for_classes)
        )
        maps = self.across_classes(patches @ classes.transpose(1, 2)).unflatten(1, grids.shape[1:3])
        return maps.permute(0, 3, 1, 2).float().contiguous()

    def logits(self, grids: torch.Tensor, shape: tuple[int, int]) -> torch.Tensor:
        """B,classes,rows,columns of `shape`."""
        return functional.interpolate(self._patch_logits(grids), shape, mode="bilinear")

    def forward(self, grids: torch.Tensor, labels: list[torch.Tensor]) -> Tensors:
        maps, truth = self._patch_logits(grids), torch.stack(labels)
        rows, columns = (slice(start, None, self.step) for start in torch.randint(self.step, (2,)).tolist())
        down, across = (
            functional.interpolate(torch.eye(cells, device=maps.device)[None], pixels, mode="linear")[0]
            for cells, pixels in zip(maps.shape[2:], truth.shape[1:], strict=True)
        )
        logits = down[:, rows].T @ maps @ across[:, columns]
        return {"loss": functional.cross_entropy(logits, truth[:, rows, columns])}


def _norm(channels: int) -> nn.Module:
    return LayerNorm2d(channels, eps=1e-6)


class SimplePyramid(nn.Module):
    """ViTDet's (Li et al., 2022): every level from the one stride-16 map."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.out_channels, half, quarter = width, max(features // 2, 1), max(features // 4, 1)
        scalers: list[tuple[int, list[nn.Module]]] = [
            (
                quarter,
                [
                    nn.ConvTranspose2d(features, half, 2, 2),
                    _norm(half),
                    nn.GELU(),
                    nn.ConvTranspose2d(half, quarter, 2, 2),
                ],
            ),
            (half, [nn.ConvTranspose2d(features, half, 2, 2)]),
            (features, []),
            (features, [nn.MaxPool2d(2)]),
        ]
        self.levels = nn.ModuleList(
            nn.Sequential(
                *scale,
                nn.Conv2d(channels, width, 1, bias=False),
                _norm(width),
                nn.Conv2d(width, width, 3, padding=1, bias=False),
                _norm(width),
            )
            for channels, scale in scalers
        )

    def forward(self, maps: torch.Tensor) -> Tensors:
        levels = {name: level(maps).float().contiguous() for name, level in zip(LEVELS, self.levels, strict=True)}
        return levels | {"64": levels["32"][:, :, ::2, ::2]}


class InstanceHead(nn.Module):
    """Mask R-CNN on a square of `side` pixels. A narrower head than ViTDet's also samples fewer boxes."""

    def __init__(self, sample: torch.Tensor, width: int, classes: int, side: int) -> None:
        super().__init__()
        self.standardise = Standardise(sample)
        self.side, share = side, min(width / VITDET_WIDTH, 1) ** 1.5
        samples, proposals = max(round(512 * share), 32), max(round(1000 * share), 100)
        pools = [MultiScaleRoIAlign(LEVELS, size, 2, canonical_scale=side // 2) for size in (7, 14)]
        self.detector = MaskRCNN(
            SimplePyramid(sample.shape[1], width),
            rpn_anchor_generator=AnchorGenerator([[side * part] for part in ANCHOR_SHARES], [[0.5, 1, 2]] * 5),
            rpn_head=RPNHead(width, 3, conv_depth=2),
            rpn_pre_nms_top_n_train=2 * proposals,
            rpn_pre_nms_top_n_test=proposals,
            rpn_post_nms_top_n_train=proposals,
            rpn_post_nms_top_n_test=proposals,
            box_roi_pool=pools[0],
            box_head=FastRCNNConvFCHead((width, 7, 7), [width] * 4, [4 * width], _norm),
            box_predictor=FastRCNNPredictor(4 * width, classes),
            box_batch_size_per_image=samples,
            mask_roi_pool=pools[1],
            mask_head=MaskRCNNHeads(width, [width] * 4, 1, _norm),
            mask_predictor=MaskRCNNPredictor(width, width, classes),
        )
        self._initialise()

    def _initialise(self) -> None:
        """From torchvision's start, narrow proposal layers lose the signal, and the first losses drown the rest."""
        for weight in (weight for weight in self.detector.rpn.head.conv.parameters() if weight.ndim > 1):
            nn.init.kaiming_normal_(weight, nonlinearity="relu")
        boxes, masks = self.detector.roi_heads.box_predictor, self.detector.roi_heads.mask_predictor
        for layer, spread in ((boxes.cls_score, 0.01), (boxes.bbox_pred, 0.001), (masks.mask_fcn_logits, 0.001)):
            nn.init.normal_(layer.weight, std=spread)
            nn.init.zeros_(layer.bias)

    def _run(self, grids: torch.Tensor, targets: list[Tensors] | None) -> tuple[list[Tensors], Tensors]:
        maps = functional.interpolate(
            self.standardise(grids).permute(0, 3, 1, 2), (self.side // STRIDE,) * 2, mode="bilinear"
        )
        levels, sizes = self.detector.backbone(maps), [(self.side, self.side)] * len(grids)
        canvas = ImageList(grids.new_empty(len(grids), 0, self.side, self.side), sizes)  # only its shape is read
        with torch.autocast(grids.device.type, enabled=False):  # bfloat16 is too coarse for box coordinates
            proposals, first_losses = self.detector.rpn(canvas, levels, targets)
            found, second_losses = self.detector.roi_heads(levels, proposals, sizes, targets)
        return found, first_losses | second_losses

    def forward(self, grids: torch.Tensor, labels: list[Tensors]) -> Tensors:
        return {"loss": torch.stack([*self._run(grids, labels)[1].values()]).sum()}

    def detect(self, grid: torch.Tensor, shape: tuple[int, int]) -> Tensors:
        """One photo's `boxes`, `labels`, `scores` and soft `masks`, at `shape` (rows, columns)."""
        return self.detector.transform.postprocess(self._run(grid[None], None)[0], [(self.side,) * 2], [shape])[0]
