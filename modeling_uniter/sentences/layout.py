"""The things of a photo and where they are: all that rule-made sentences know of it."""

import random
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch.nn import functional

from ..model.packing import WHOLE_AREA
from ..processing.regions import Regions
from .wording import word_lists

TextVectors = Callable[[Sequence[str]], torch.Tensor]

SURE, POSSIBLE = 0.85, 0.3  # between these confidences, a class is neither counted nor said to be absent
PERSON = "person"
CLEAR_LEAD = 0.08  # of the photo's side, between centres
OPPOSITE = {"left": "right", "right": "left", "top": "bottom", "bottom": "top"}
CLEAR_COSINE = 0.006  # the lead that a colour or a kind of person needs over the next
SMALLEST_DESCRIBED = 0.02  # of the photo; a smaller box's vector is mostly of its surroundings


@dataclass(frozen=True)
class Thing:
    name: str
    box: tuple[float, float, float, float]  # as shares of the photo
    region: int | None = None
    colour: str | None = None
    kind: str | None = None  # a narrower name

    @property
    def x(self) -> float:
        return (self.box[0] + self.box[2]) / 2

    @property
    def y(self) -> float:
        return (self.box[1] + self.box[3]) / 2

    @property
    def area(self) -> float:
        return (self.box[2] - self.box[0]) * (self.box[3] - self.box[1])

    def gap_to(self, other: "Thing") -> float:
        return max(max(self.box[axis] - other.box[axis + 2], other.box[axis] - self.box[axis + 2]) for axis in (0, 1))


def toward(side: str, thing: Thing) -> float:
    """How far it is from the middle of the photo in that direction."""
    return {"left": 0.5 - thing.x, "right": thing.x - 0.5, "top": 0.5 - thing.y, "bottom": thing.y - 0.5}[side]


def leads(side: str, these: Sequence[Thing], those: Sequence[Thing]) -> bool:
    return min(toward(side, one) for one in these) - max(toward(side, one) for one in those) > CLEAR_LEAD


@dataclass(frozen=True)
class Layout:
    things: tuple[Thing, ...]
    classes: tuple[str, ...]  # all that the detector knows
    doubtful: frozenset[str] = frozenset()
    scene: str = "scene"
    expected: tuple[str, ...] = ()  # what other photos have beside its things
    # From captions, which tell of things without boxes: the words that they can tell of, and those that they agree on.
    words: frozenset[str] = frozenset()
    mentioned: frozenset[str] = frozenset()

    @cached_property
    def groups(self) -> dict[str, list[Thing]]:
        """The things of each class of which no other is suspected."""
        groups = defaultdict(list)
        for thing in self.things:
            if thing.name not in self.doubtful:
                groups[thing.name].append(thing)
        return dict(groups)

    @cached_property
    def absent(self) -> list[str]:
        there = {thing.name for thing in self.things} | self.doubtful
        return [name for name in self.classes if name not in there]

    def things_called(self, name: str) -> list[Thing] | None:
        """All of them, or None where there may be others."""
        is_known = name not in self.doubtful and (name in self.classes or name in self.words)
        return self.groups.get(name, []) if is_known else None

    def mirrored(self) -> Self:
        flipped = (replace(one, box=(1 - one.box[2], one.box[1], 1 - one.box[0], one.box[3])) for one in self.things)
        return replace(self, things=tuple(flipped))

    def other_names(self, rng: random.Random) -> dict[str, str]:
        """For `renamed`: each class that is there changes places with an absent one."""
        there = sorted({thing.name for thing in self.things})[: len(self.absent)]
        pairs = dict(zip(there, rng.sample(self.absent, len(there)), strict=True))
        return pairs | {new: old for old, new in pairs.items()}

    def renamed(self, names: Mapping[str, str]) -> Self:
        """What was seen of a thing's looks does not hold under another name."""
        things = (Thing(names[one.name], one.box, one.region) if one.name in names else one for one in self.things)
        return replace(self, things=tuple(things), doubtful=frozenset(names.get(name, name) for name in self.doubtful))


def plain_names(class_names: Sequence[str]) -> list[str | None]:
    """As words, and None for the background and for a detector's unused classes."""
    names = [" ".join(name.replace("_", " ").lower().split()) for name in class_names]
    return [
        name if place and not re.fullmatch(r"n/a|none|label \d+|", name) else None for place, name in enumerate(names)
    ]


def layout_of(regions: Regions, names: Sequence[str | None], text_vectors: TextVectors | None = None) -> Layout:
    """With a text tower, colours and the scene are its clear choices among fixed words."""
    assert regions.class_probs is not None
    probs, positions = regions.class_probs.float(), regions.positions
    is_part = torch.arange(len(regions)).gt(0) | (positions[:, 6] < WHOLE_AREA)
    scores, best = (probs * is_part[:, None] * torch.tensor([name is not None for name in names])).max(1)
    is_sure = scores > SURE
    suspected = (probs[is_part & ~is_sure] > POSSIBLE).any(0).nonzero()[:, 0].tolist()
    things = [
        Thing(str(names[int(best[place])]), tuple(positions[place, :4].tolist()), place)
        for place in is_sure.nonzero()[:, 0].tolist()
    ]
    doubtful = frozenset(filter(None, (names[place] for place in suspected)))
    layout = Layout(tuple(things), tuple(dict.fromkeys(filter(None, names))), doubtful)
    if text_vectors is None:
        return layout
    return _with_looks(layout, functional.normalize(regions.features.float()), text_vectors)


def annotated_layout(regions: Regions, classes: tuple[str, ...]) -> Layout:
    """Of boxes that people drew and named. They are taken to be all there are."""
    named = zip(plain_names(["", *(regions.objects or ())])[1:], regions.positions[:, :4].tolist(), strict=True)
    return Layout(tuple(Thing(name, tuple(box), place) for place, (name, box) in enumerate(named) if name), classes)


def _with_looks(layout: Layout, looks: torch.Tensor, text_vectors: TextVectors) -> Layout:
    lists = word_lists("nouns")

    def chosen(region: int, template: str, words: Sequence[str]) -> str | None:
        best = (text_vectors([template.replace("{}", word) for word in words]) @ looks[region]).topk(2)
        return words[int(best.indices[0])] if best.values[0] - best.values[1] > CLEAR_COSINE else None

    def described(thing: Thing) -> Thing:
        if thing.area < SMALLEST_DESCRIBED or thing.region is None:
            return thing
        if thing.name != PERSON:
            return replace(thing, colour=chosen(thing.region, f"a {{}} {thing.name}", lists["colours"]))
        colour = chosen(thing.region, "a person in a {} shirt", lists["colours"])
        return replace(thing, colour=colour, kind=chosen(thing.region, "a {}", lists["people"]))

    scene = chosen(0, "a photo of a {}", lists["scenes"]) or layout.scene
    return replace(layout, things=tuple(map(described, layout.things)), scene=scene)
