"""The sample in memory, and the changes to a photo that keep it from being learnt by heart."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch.nn import functional

from modeling_uniter import Regions, RegionStore, UniterProcessor
from modeling_uniter.sentences.layout import Layout, Thing, layout_of, plain_names
from modeling_uniter.sentences.wording import Wording
from modeling_uniter.tasks.twins import changed_regions

from .lexicon import Lexicon, stand_in
from .sample import ENCODED_CAPTIONS, Sample

BOX_JITTER = 0.01  # of the photo


class Row(NamedTuple):
    text: str
    vector: torch.Tensor
    regions: Regions


@dataclass
class View:
    """A photo as a lesson shows it. `names` are the classes that have changed places."""

    regions: Regions
    layout: Layout
    names: Mapping[str, str]

    def moved(self, boxes: torch.Tensor) -> Self:
        """With these boxes, as shares of the photo."""
        things = (replace(one, box=tuple(boxes[one.region].tolist())) for one in self.layout.things)
        regions = replace(self.regions, boxes=boxes * torch.tensor(self.regions.size * 2))
        return replace(self, regions=regions, layout=replace(self.layout, things=tuple(things)))


class Corpus:
    def __init__(self, sample: Sample, store: RegionStore, processor: UniterProcessor, seed: int) -> None:
        self.sample, self.rng, self.generator = sample, random.Random(seed), torch.Generator().manual_seed(seed)
        self.text_vectors = processor.get_extractor().text_vectors
        self.regions = {photo: store[photo] for photo in sample.photos}
        # The detector lists some classes that it never finds.
        found = {thing.name for things in sample.annotated.values() for thing in things}
        self.names = [name if name in found else None for name in plain_names(store.class_names or [])]
        self.lexicon = Lexicon(list(filter(None, self.names)))
        self.wording = Wording(self.rng, self.lexicon.synonyms)

    @cached_property
    def detected(self) -> dict[str, Layout]:
        return {photo: layout_of(regions, self.names, self.text_vectors) for photo, regions in self.regions.items()}

    @cached_property
    def annotated(self) -> dict[str, Layout]:
        """True where the detector is wrong, so that the starter learns how far to trust it."""

        def layout(photo: str, things: tuple[Thing, ...]) -> Layout:
            return replace(self.detected[photo], things=things, doubtful=frozenset())

        return {photo: layout(photo, things) for photo, things in self.sample.annotated.items()}

    @cached_property
    def captions(self) -> list[Row]:
        pairs = [(text, photo) for photo, texts in self.sample.captions.items() for text in texts[:ENCODED_CAPTIONS]]
        vectors = self.text_vectors([text for text, _ in pairs])
        return [Row(text, vector, self.regions[photo]) for (text, photo), vector in zip(pairs, vectors, strict=True)]

    @cached_property
    def caption_vectors(self) -> torch.Tensor:
        return torch.stack([row.vector for row in self.captions])

    @cached_property
    def looks(self) -> torch.Tensor:
        """Of each whole photo."""
        return functional.normalize(torch.stack([regions.features[0].float() for regions in self.regions.values()]))

    def chance(self, share: float) -> bool:
        return self.rng.random() < share

    def noise(self, scale: float) -> torch.Tensor:
        """As one sentence differs from another."""
        first, second = (self.rng.choice(self.captions).vector for _ in range(2))
        return scale * (first - second) / 2**0.5

    def view(self, layouts: Mapping[str, Layout], photo: str, renaming: float) -> View:
        layout, names = layouts[photo], {}
        if self.chance(renaming):
            names = layout.other_names(self.rng)
        is_mirrored = self.chance(0.5)
        columns = {self.names.index(old): self.names.index(new) for old, new in names.items()}
        regions = changed_regions(self.regions[photo], is_mirrored, columns)
        return View(self.jittered(regions), (layout.mirrored() if is_mirrored else layout).renamed(names), names)

    def jittered(self, regions: Regions) -> Regions:
        """Its exact boxes and confidences would tell which photo it is."""
        assert regions.class_probs is not None
        size, is_box = torch.tensor(regions.size * 2), regions.class_probs[:, :1] < 1
        shifts = torch.randn(len(regions), 4, generator=self.generator) * regions.positions[:, 4:6].repeat(1, 2)
        boxes = (regions.boxes + 3 * BOX_JITTER * shifts * size * is_box).clamp(min=0).minimum(size)
        probs = regions.class_probs.float()
        probs[:, 0] *= (0.25 * torch.randn(len(regions), generator=self.generator)).exp()
        return replace(regions, boxes=boxes, class_probs=functional.normalize(probs, p=1))

    def row(self, text: str, view: View, noise: torch.Tensor) -> Row:
        """Of a rule-made text."""
        return Row(text, stand_in(self.lexicon.gist(text, view.names), self.text_vectors, noise), view.regions)
