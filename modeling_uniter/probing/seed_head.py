"""An instance head that a few hundred photos can train: every patch proposes the object that it lies on.

Mask R-CNN must first learn a pyramid, anchors and proposals, and only a few boxes of a photo then teach its masks.
Here each patch of an object is an example, as in SOLO (Wang et al., 2020), and masks come from the likeness of patches.
"""

import torch
from torch import nn
from torch.nn import functional
from torchvision.ops import masks_to_boxes

from .dense_heads import Tensors
from .probe import Standardise

FINENESS = 2  # a mask has this many cells to a patch's side
KEY_WIDTH, DROPOUT = 16, 0.5
NEIGHBOURS = 2  # on each side of a patch, whose likeness to it shows the edges around it
LEAST_COVER = 0.3  # of a patch, for it to be taught an object
SAME_MASK, MOST_FOUND, CLASSES_OF_EACH = 0.5, 50, 2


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
