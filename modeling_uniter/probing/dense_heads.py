"""The segmentation heads. Each takes patch grids, B,rows,columns,D, and is built from a sample of patches."""

import torch
from torch import nn
from torch.nn import functional
from torchvision.models.convnext import LayerNorm2d
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead, FastRCNNPredictor
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.mask_rcnn import MaskRCNN, MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import MultiScaleRoIAlign, masks_to_boxes

from .probe import Standardise

STRIDE = 16
LEVELS = ["4", "8", "16", "32"]
ANCHOR_SHARES = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)  # of the side; ViTDet's sizes assume 1024 pixels
VITDET_WIDTH, SEGMENTER_WIDTH = 256, 768
SPARSE_STEP = 4  # pixels; it divides STRIDE

Tensors = dict[str, torch.Tensor]
FINENESS = 2  # a mask has this many cells to a patch's side
KEY_WIDTH, DROPOUT = 16, 0.5
NEIGHBOURS = 2  # on each side of a patch, whose likeness to it shows the edges around it
LEAST_COVER = 0.3  # of a patch, for it to be taught an object
SAME_MASK, MOST_FOUND, CLASSES_OF_EACH = 0.5, 50, 2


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


class SeedHead(nn.Module):
    """`labels` are each photo's `masks`, as shares of the fine cells, their `labels`, and the `ignored` crowds."""

    def __init__(self, sample: torch.Tensor, width: int, classes: int, cells: int) -> None:
        super().__init__()
        self.cells, self.standardise, self.dropout = cells, Standardise(sample), nn.Dropout(DROPOUT)
        self.edges = nn.Conv2d((2 * NEIGHBOURS + 1) ** 2, width, 1)
        self.match, self.naming = nn.Linear(sample.shape[1], width), nn.Linear(sample.shape[1], classes)
        self.context = nn.ModuleList(
            nn.Sequential(nn.GroupNorm(1, width), nn.GELU(), nn.Conv2d(width, width, 3, padding=step, dilation=step))
            for step in (1, 2)
        )
        # A seed's query, its object's centre and reach, the mask's bias, the weight of likeness, and its quality.
        self.seeds = nn.Conv2d(width, KEY_WIDTH + 7, 1)
        self.keys = nn.Conv2d(width, (KEY_WIDTH + 1) * FINENESS**2, 1)
        for weight in (*self.naming.parameters(), *self.seeds.parameters()):
            nn.init.normal_(weight, std=0.01)

    def _propose(self, grids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """For each of the P patches: B,P,cells mask logits, B,P logits of their quality, and B,P,C class logits."""
        resampled = functional.interpolate(grids.permute(0, 3, 1, 2), (self.cells,) * 2, mode="bilinear")
        patches = self.standardise(resampled.permute(0, 2, 3, 1))
        directions = functional.normalize(patches - patches.mean((1, 2), keepdim=True) / 2, dim=3).flatten(1, 2)
        likeness = (directions @ directions.mT).float().unflatten(2, (self.cells,) * 2)
        patches = self.dropout(patches)
        maps = self.match(patches).permute(0, 3, 1, 2) + self.edges(8 * _around_each(likeness))
        for block in self.context:
            maps = maps + block(maps)
        maps = functional.gelu(maps)
        seeds = self.seeds(maps).float().flatten(2).mT
        query, shift, reach, bias, trust, quality = seeds.split([KEY_WIDTH, 2, 2, 1, 1, 1], 2)
        alike = functional.interpolate(likeness, scale_factor=FINENESS, mode="bilinear").flatten(2) - 0.3
        keys = functional.pixel_shuffle(self.keys(maps).float(), FINENESS).flatten(2)
        centres, places = _places(self.cells, grids.device) + shift / 4, _places(self.cells * FINENESS, grids.device)
        # The squared distance from the centre, written out so that one product gives the whole mask.
        tightness = 20 * reach.clamp(-5, 5).exp()
        constant = bias + 1 - (tightness * centres.square()).sum(2, keepdim=True)
        weights = torch.cat([query, torch.ones_like(bias), 2 * tightness * centres, -tightness], 2)
        terms = torch.cat([keys, torch.cat([places, places.square()], 1).T.expand(len(keys), -1, -1)], 1)
        with torch.autocast(grids.device.type, enabled=False):
            masks = weights @ terms + constant + 5 * (1 + trust) * alike
            return masks, quality[..., 0], self.naming(patches.float()).flatten(1, 2)

    def forward(self, grids: torch.Tensor, labels: list[Tensors]) -> Tensors:
        if torch.rand(()) < 0.5:  # features are cached, so their grid is mirrored in place of the photo
            grids = grids.flip(2)
            labels = [photo | {name: photo[name].flip(-1) for name in ("masks", "ignored")} for photo in labels]
        logits, quality, classes = self._propose(grids)
        truth, names, weights, counts = map(torch.stack, zip(*map(self._of_each_seed, labels), strict=True))
        is_seed = names > 0
        logits, truth, weights = logits[is_seed], truth[is_seed], weights[is_seed] / weights.sum().clamp(min=1e-6)
        shares = logits.sigmoid()
        dice = 1 - 2 * (shares * truth).sum(1) / (shares + truth).sum(1)
        pixels = functional.binary_cross_entropy_with_logits(logits, truth, reduction="none").mean(1)
        found = (logits > 0).float()
        overlap = torch.zeros_like(quality).index_put(
            (is_seed,), found.minimum(truth).sum(1) / found.maximum(truth).sum(1)
        )
        rating = functional.binary_cross_entropy_with_logits(quality, overlap, counts)
        naming = functional.cross_entropy(classes[is_seed], names[is_seed], reduction="none", label_smoothing=0.05)
        return {"loss": ((dice + 2 * pixels + naming / 2) * weights).sum() + 2 * rating}

    def _of_each_seed(self, photo: Tensors) -> tuple[torch.Tensor, ...]:
        """Its object's mask and class, or 0, its weight among the seeds, and whether it counts at all."""
        masks = functional.pad(photo["masks"], (0, 0, 0, 0, 1, 0))
        covers = functional.avg_pool2d(masks, FINENESS).flatten(1)
        cover, owner = covers.max(0)
        owner = owner * (cover >= LEAST_COVER)
        weights = (owner > 0) * owner.bincount()[owner] ** -0.5  # large objects count more, but not by their area
        counts = functional.avg_pool2d(photo["ignored"][None], FINENESS).flatten() < LEAST_COVER
        return masks.flatten(1)[owner], functional.pad(photo["labels"], (1, 0))[owner], weights, counts.float()

    def detect(self, grid: torch.Tensor, shape: tuple[int, int]) -> Tensors:
        """One photo's `boxes`, `labels`, `scores` and soft `masks`, at `shape` (rows, columns)."""
        logits, quality, classes = (part[0] for part in self._propose(grid[None]))
        found, quality, side = (logits > 0).float(), quality.sigmoid(), self.cells * FINENESS
        shared = found @ found.T
        overlap = shared / (shared.diagonal() + shared.diagonal()[:, None] - shared).clamp(min=1)
        # On new photos the learnt quality is too sure. A good mask also has sharp edges, and the patches in it agree.
        inside = functional.avg_pool2d(found.view(-1, side, side), FINENESS).flatten(1)
        sharpness = (logits > 1).sum(1) / (logits > -1).sum(1).clamp(min=1)
        quality = quality * sharpness * (overlap * functional.normalize(inside, p=1)).sum(1)
        is_free, kept = found.any(1), list[int]()
        for seed in quality.argsort(descending=True).tolist():
            if is_free[seed] and len(kept) < MOST_FOUND:
                kept.append(seed)
                is_free &= overlap[seed] <= SAME_MASK
        # The seeds that agree with a kept one vote on its mask and its class.
        votes = functional.normalize((overlap[kept] > SAME_MASK) * overlap[kept] * (quality + 1e-6), p=1)
        shares, names = (votes @ classes)[:, 1:].softmax(1).topk(min(CLASSES_OF_EACH, classes.shape[1] - 1))
        masks = functional.interpolate((votes @ logits.sigmoid()).view(-1, 1, side, side), shape, mode="bilinear")
        is_seen = (masks > 0.5).flatten(1).any(1)
        masks, shares, names = masks[is_seen], (shares * quality[kept, None])[is_seen], names[is_seen] + 1
        boxes = masks_to_boxes(masks[:, 0] > 0.5) + masks.new_tensor([0, 0, 1, 1])
        each = names.shape[1]
        return {
            "masks": masks.repeat_interleave(each, 0),
            "boxes": boxes.repeat_interleave(each, 0),
            "labels": names.flatten(),
            "scores": shares.flatten(),
        }


def _around_each(likeness: torch.Tensor) -> torch.Tensor:
    """B,P,rows,columns of every patch with all, to B,N,rows,columns of every patch with its N neighbours."""
    cells, side = likeness.shape[2], 2 * NEIGHBOURS + 1
    windows = functional.pad(likeness, (NEIGHBOURS,) * 4).unfold(2, side, 1).unfold(3, side, 1)
    own = windows.unflatten(1, (cells, cells)).diagonal(dim1=1, dim2=3).diagonal(dim1=1, dim2=2)
    return own.flatten(1, 2)


def _places(cells: int, device: torch.device) -> torch.Tensor:
    """cells²,2: the centres of a grid's cells, from −0.5 to 0.5."""
    line = (torch.arange(cells, device=device) + 0.5) / cells - 0.5
    return torch.cartesian_prod(line, line)
