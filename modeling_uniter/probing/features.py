"""A backbone's features, computed once. The cache is a region store, so it resumes and follows changed photos."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from PIL import Image

from ..checkpoints.loading import read_checkpoint
from ..data.extraction import GivenBoxes, fill_store
from ..data.photos import PhotoReaders
from ..data.store import RegionStore
from ..model.modeling_uniter import UniterModel
from ..processing.backbone import Backbone, model_type, pick_layer, unit_scale
from ..processing.extractor_base import Extractor, without_places
from ..processing.extractors import BackboneExtractor, grid_boxes
from ..processing.model_names import BackboneName
from ..processing.regions import Regions
from ..runtime.errors import UserError
from ..runtime.identity import digest
from ..tasks.running import forward


@dataclass
class PatchFeatures(BackboneExtractor):
    """Every patch as a region or, given boxes, what `detr` and `grid` would give for them."""

    name = "patches"
    bf16: bool = False

    @cached_property
    def backbone_model(self) -> Backbone:
        backbone = super().backbone_model
        for layer in backbone.model.modules() if self.bf16 else []:  # or autocast would convert them for every photo
            if isinstance(layer, torch.nn.Linear):
                layer.bfloat16()
        return backbone

    def __call__(self, photo: object, boxes: object = None) -> Regions:
        with torch.autocast(torch.device(self.device).type, torch.bfloat16, enabled=self.bf16):
            return super().__call__(photo, boxes)

    def find(self, image: Image.Image) -> Regions:
        grid, _ = self.backbone_model(image)
        return Regions(unit_scale(grid.flatten(0, 1)), grid_boxes(image.size, len(grid)), image.size)


@dataclass
class UniterFeatures(Extractor):
    """The states that UNITER gives a photo's boxes, seen together beside an empty text."""

    name = "uniter"
    checkpoint: str = ""

    def __post_init__(self) -> None:
        self.parsed = BackboneName.parse(self.checkpoint)
        self.start = read_checkpoint(self.parsed.model)
        if self.start.processor.extractor is None:
            raise UserError(f"{self.checkpoint} records no extractor, so it cannot be given photos.")

    @cached_property
    def settings(self) -> dict[str, object]:
        """The weights by their content, wherever they lie."""
        return {"name": self.name, "checkpoint": self.parsed.at(self.start.digest())}

    @cached_property
    def encoder(self) -> UniterModel:
        if not self.parsed.untrained:
            return self.start.whole().base_model.eval().to(self.device)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return UniterModel(self.start.config).eval().to(self.device)

    def load(self, detect: bool) -> None:
        _ = self.encoder
        self.start.processor.get_extractor(self.device).load(detect=False)

    def describe(self, image: Image.Image, boxes: torch.Tensor) -> Regions:
        processor = self.start.processor
        inputs = processor(text="", regions=processor.get_extractor(self.device)(image, boxes))
        layers = forward(self.encoder, dict(inputs) | {"output_hidden_states": True}).hidden_states
        states = pick_layer(layers, -1 if self.parsed.layer is None else self.parsed.layer)
        return Regions(unit_scale(states[0, -len(boxes) :].cpu()), boxes, image.size)


def open_features(backbone: str, size: int, bf16: bool, of_boxes: bool, device: str) -> Extractor:
    model = BackboneName.parse(backbone).model
    extractor = PatchFeatures(backbone, backbone_size=size, bf16=bf16, device=device)
    if model_type(model, extractor.backbone_revision) != "uniter":
        return extractor
    if not of_boxes:
        raise UserError(f"{model} is a UNITER checkpoint, which has no patches. It takes `objects` and `attributes`.")
    return UniterFeatures(extractor.backbone, device=device)


def cache_features(
    extractor: Extractor, photos: PhotoReaders, boxes: Mapping[str, GivenBoxes] | None, folder: Path
) -> RegionStore:
    store = folder / f"features-{digest(without_places(extractor.settings), [])[:8]}"  # as format 1 named a Hub model's
    if skipped := fill_store(photos.items(), len(photos), store, extractor, boxes, shared=True).skipped:
        raise UserError(f"These photos could be read at the start, and now cannot: {', '.join(skipped):.300}.")
    return RegionStore(store)
