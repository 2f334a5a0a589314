"""What statements, phrases and questions share: choosing things, and the words for where they are."""

import random
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar

from .layout import PERSON, Layout, Thing
from .wording import Noun, Wording

T = TypeVar("T")

KINDS = ("place", "number", "size", "colour", "presence", "absence")
TRIES = 4
CLEAR_LEAD = 0.08  # of the photo's side, between centres
CLEAR_RATIO = 1.6  # between areas
OPPOSITE = {"left": "right", "right": "left", "top": "bottom", "bottom": "top"}
UPRIGHT_WORDS = {
    "top": {"end": "top", "other_end": "bottom", "half": "upper", "height": "higher", "way": "up", "low": "high"},
    "bottom": {"end": "bottom", "other_end": "top", "half": "lower", "height": "lower", "way": "down", "low": "low"},
}


class NothingToSay(Exception):
    """The layout has no clear fact of the kind that was drawn."""


def toward(side: str, thing: Thing) -> float:
    """How far it is from the middle of the photo in that direction."""
    return {"left": 0.5 - thing.x, "right": thing.x - 0.5, "top": 0.5 - thing.y, "bottom": thing.y - 0.5}[side]


def leads(side: str, these: Sequence[Thing], those: Sequence[Thing]) -> bool:
    return min(toward(side, one) for one in these) - max(toward(side, one) for one in those) > CLEAR_LEAD


class Speaker:
    def __init__(self, layout: Layout, wording: Wording) -> None:
        self.layout, self.wording, self.say = layout, wording, wording.say
        self.rng: random.Random = wording.rng

    def of_kind(self, kind: str) -> tuple:
        """One of `KINDS`. It raises `NothingToSay` as often as not."""
        raise NotImplementedError

    def attempt(self, kind: str) -> tuple | None:
        for _ in range(TRIES):
            with suppress(NothingToSay):
                return self.of_kind(kind)
        return None

    def pick(self, options: Sequence[T]) -> T:
        if not options:
            raise NothingToSay
        return self.rng.choice(options)

    def require(self, holds: object) -> None:
        if not holds:
            raise NothingToSay

    def group(self, besides: Sequence[Thing] = ()) -> list[Thing]:
        return self.pick([group for group in self.layout.groups.values() if group is not besides])

    def noun(self, things: Sequence[Thing]) -> Noun:
        kinds = {thing.kind for thing in things}
        is_narrow = len(kinds) == 1 and self.rng.random() < 0.7
        return self.wording.noun((is_narrow and kinds.pop()) or things[0].name)

    def two_groups(self) -> tuple[list[Thing], list[Thing], dict[str, str]]:
        """Of different classes, with their nouns as the slots `a` and `b`."""
        these = self.group()
        those = self.group(besides=these)
        return these, those, {"a": self.noun(these).one, "b": self.noun(those).one}

    def size_between(self, these: Sequence[Thing], those: Sequence[Thing]) -> tuple[str, str]:
        """The word that is right of these against those, and the wrong one."""
        ratios = [one.area / max(other.area, 1e-9) for one in these for other in those]
        self.require(min(ratios) > CLEAR_RATIO or max(ratios) < 1 / CLEAR_RATIO)
        larger, smaller = self.say("larger"), self.say("smaller")
        return (larger, smaller) if min(ratios) > 1 else (smaller, larger)

    def side_between(self, these: Sequence[Thing], those: Sequence[Thing]) -> str:
        return self.pick([side for side in OPPOSITE if leads(side, these, those)])

    def relation(self, side: str) -> str:
        if side in UPRIGHT_WORDS:
            return self.say("higher" if side == "top" else "lower")
        return self.say("side_of", side=side)

    def spot(self, side: str, start: str = "at") -> str:
        """Such as "on the left". `side` may also be "middle", or a corner such as "top left"."""
        end, _, across = side.partition(" ")
        return self.say(f"{start}_{'corner' if across else side}", side=across or side, **UPRIGHT_WORDS.get(end, {}))

    def coloured(self, thing: Thing, noun: str, colour: str) -> str:
        return self.say("dressed" if thing.name == PERSON else "coloured", a=noun, colour=colour)

    def other_count(self, count: int) -> int:
        return self.pick([count + step for step in (-3, -2, -1, -1, -1, -1, 1, 1, 1, 1, 2, 3) if count + step > 0])
