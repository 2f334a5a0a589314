"""Referring phrases and questions about a layout, and what they share with statements."""

import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from .layout import CLEAR_LEAD, OPPOSITE, PERSON, Layout, Thing, leads, toward
from .wording import UPRIGHT_WORDS, Noun, Wording, marked

T = TypeVar("T")
Pointing = tuple[str, Thing]
Asked = tuple[str, str]

KINDS = ("place", "number", "size", "colour", "presence", "absence")
TRIES = 4
MOST_COUNTED = 10
OFF_CENTRE = 0.12  # of the photo's side
CLEAR_RATIO = 1.6  # between areas
NOTICED = 0.2  # of a thing's area: a smaller one of its class is no rival
FULLY_PROMINENT = 0.06  # of the photo
ORDINALS = (("second", "2nd"), ("third", "3rd"))
# How much of each quality a thing has, in units of a clear lead.
QUALITIES: dict[str, Callable[[Thing], float]] = {
    "front": lambda thing: (thing.box[3] + 0.5 * thing.area**0.5) / CLEAR_LEAD,
    "back": lambda thing: -(thing.box[3] + 0.5 * thing.area**0.5) / CLEAR_LEAD,
    "largest": lambda thing: thing.area**0.5 / 0.05,
    "smallest": lambda thing: -(thing.area**0.5) / 0.05,
    "tallest": lambda thing: -thing.box[1] / 0.05,
    "shortest": lambda thing: thing.box[1] / 0.05,
    "partial": lambda thing: 2.0 * (min(thing.box[0], 1 - thing.box[2]) < 0.01),
}
SIZES = ("largest", "largest", "smallest", "smallest", "tallest", "shortest")
PLACES = (*["left", "right"] * 6, "top", "bottom", "front", "front", "back", "partial")


class NothingToSay(Exception):
    """The layout has no clear fact of the kind that was drawn."""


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

    @property
    def present(self) -> list[str]:
        return [*self.layout.groups, *sorted(self.layout.mentioned)]

    def lacking(self) -> str:
        """People ask for what they would expect."""
        expected = [name for name in self.layout.expected if self.layout.things_called(name) == []]
        return self.pick(expected if expected and self.rng.random() < 0.7 else self.layout.absent)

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

    def other_count(self, count: int) -> int:
        return self.pick([count + step for step in (-3, -2, -1, -1, -1, -1, 1, 1, 1, 1, 2, 3) if count + step > 0])


class Phrases(Speaker):
    def target(self) -> tuple[Thing, list[Thing]]:
        """A thing to point at, and those of its class that it could be mistaken for."""
        things = self.layout.things
        self.require(things)
        (target,) = self.rng.choices(things, [min(thing.area / FULLY_PROMINENT, 1) ** 2 + 1e-6 for thing in things])
        self.require(self.rng.random() < 2 * target.area / FULLY_PROMINENT)
        least = min(NOTICED * target.area, FULLY_PROMINENT / 2)
        return target, [one for one in things if one is not target and one.name == target.name and one.area > least]

    def of_kind(self, kind: str) -> Pointing:
        self.require(kind not in ("number", "absence"))
        target, rivals = self.target()
        self.require(bool(rivals) != (kind == "presence") or (kind in ("place", "colour") and self.rng.random() < 0.15))
        ways: dict[str, Sequence[Callable[[Thing, list[Thing]], str]]] = {
            "place": [
                *[self.by_place] * 10,
                self.in_the_middle,
                self.in_a_corner,
                self.in_order,
                *[self.by_landmark] * 2,
            ],
            "size": [self.by_size],
            "colour": [self.by_colour],
            "presence": [lambda thing, _: self.say("named_phrase", a=self.name(thing))],
        }
        return marked(self.pick(ways[kind])(target, rivals)).text, target

    def name(self, thing: Thing) -> str:
        """Its noun, at times with more than is needed."""
        noun = self.noun([thing]).one
        return (
            self.wording.coloured(thing.name == PERSON, noun, thing.colour)
            if thing.colour and self.rng.random() < 0.1
            else noun
        )

    def worded(self, target: Thing, rivals: Sequence[Thing], quality: str) -> str:
        is_far = quality in ("left", "right") and self.rng.random() < 0.12
        spot = self.say("far_side", side=quality) if is_far else self.wording.spot(quality)
        slots = {"word": self.wording.spot(quality, "extreme"), "spot": spot}
        prominent = [one for one in self.layout.things if one.area > NOTICED * target.area]
        if len(prominent) <= len(rivals) + 1 and self.rng.random() < 0.2:
            return self.say("bare_phrase", **slots)
        return self.say("phrase", a=self.name(target), **slots)

    def stands_out(self, quality: str, target: Thing, rivals: Sequence[Thing]) -> bool:
        if quality in OPPOSITE:
            return leads(quality, [target], rivals) if rivals else toward(quality, target) > CLEAR_LEAD
        return bool(rivals) and all(QUALITIES[quality](target) - QUALITIES[quality](one) > 1 for one in rivals)

    def by_place(self, target: Thing, rivals: list[Thing]) -> str:
        return self.worded(target, rivals, self.pick([one for one in PLACES if self.stands_out(one, target, rivals)]))

    def by_size(self, target: Thing, rivals: list[Thing]) -> str:
        return self.worded(target, rivals, self.pick([one for one in SIZES if self.stands_out(one, target, rivals)]))

    def in_the_middle(self, target: Thing, rivals: list[Thing]) -> str:
        self.require(abs(target.x - 0.5) < 0.2 and all(abs(one.x - 0.5) > abs(target.x - 0.5) + 0.05 for one in rivals))
        return self.worded(target, rivals, "middle")

    def in_a_corner(self, target: Thing, rivals: list[Thing]) -> str:
        end, side = (
            self.pick([one for one in sides if toward(one, target) > CLEAR_LEAD])
            for sides in (list(UPRIGHT_WORDS), ("left", "right"))
        )
        reaches = [toward(end, one) + toward(side, one) for one in (target, *rivals)]
        self.require(all(reaches[0] - reach > CLEAR_LEAD for reach in reaches[1:]))
        return self.worded(target, rivals, f"{end} {side}")

    def in_order(self, target: Thing, rivals: list[Thing]) -> str:
        side = self.pick(["left", "right"])
        ahead = sum(toward(side, one) > toward(side, target) for one in rivals)
        self.require(0 < ahead < min(len(rivals), 3) and all(abs(one.x - target.x) > 0.04 for one in rivals))
        return self.say("ordinal_phrase", nth=self.pick(ORDINALS[ahead - 1]), a=self.noun([target]).one, side=side)

    def by_landmark(self, target: Thing, rivals: list[Thing]) -> str:
        if len(rivals) == 1 and self.rng.random() < 0.15:
            side = self.wording.relation(self.side_between([target], rivals))
            return self.say("peer_phrase", a=self.wording.noun(target.name).one, side=side)
        marks = self.pick([group for name, group in self.layout.groups.items() if name != target.name])

        def distance(thing: Thing) -> float:
            return min(max(thing.gap_to(mark), 0) + abs(thing.x - mark.x) / 2 for mark in marks)

        sides = [side for side in OPPOSITE if leads(side, [target], marks)]
        sides = [self.wording.relation(side) for side in sides if all(leads(side, marks, [one]) for one in rivals)]
        is_nearest = distance(target) < 0.2 and all(distance(one) > distance(target) + 0.05 for one in rivals)
        side = self.pick(sides + [self.pick([self.say("near"), "with", "closest to"])] * 3 * is_nearest)
        return self.say("related_phrase", a=self.name(target), side=side, b=self.noun(marks).one)

    def by_colour(self, target: Thing, rivals: list[Thing]) -> str:
        self.require(target.colour and all(one.colour != target.colour for one in rivals))
        return self.say(
            "named_phrase", a=self.wording.coloured(target.name == PERSON, self.noun([target]).one, str(target.colour))
        )


class Questions(Speaker):
    def of_kind(self, kind: str) -> Asked:
        ways: dict[str, Sequence[Callable[[], Asked]]] = {
            "place": [self.which_side, self.is_beside, self.is_beside, self.what_is_beside, self.what_is_there],
            "number": [*[self.how_many] * 5, self.is_the_count],
            "size": [self.is_larger],
            "colour": [self.what_colour],
            "presence": [lambda: self.is_there(self.pick(self.present), "yes")] * 8 + [self.where],
            "absence": [lambda: self.is_there(self.lacking(), "no")],
        }
        worded, answer = self.pick(ways[kind])()
        question = marked(worded).text
        return (f"{question[0].upper()}{question[1:]}?" if self.rng.random() < 0.8 else question), answer

    def yes_or_no(self, right: str, wrong: str) -> tuple[str, str]:
        return self.pick([(right, "yes"), (wrong, "no")])

    def which_side(self) -> Asked:
        things = self.group()
        side = self.pick([side for side in ("left", "right") if all(toward(side, one) > OFF_CENTRE for one in things)])
        return self.say("ask_side", a=self.noun(things).one), side

    def is_beside(self) -> Asked:
        these, those, nouns = self.two_groups()
        side = self.side_between(these, those)
        asked, answer = self.yes_or_no(side, OPPOSITE[side])
        return self.say("ask_relation", side=self.wording.relation(asked), **nouns), answer

    def what_is_beside(self) -> Asked:
        marks, side = self.group(), self.pick(list(OPPOSITE))
        names = {thing.name for thing in self.layout.things if leads(side, [thing], marks)}
        self.require(len(names) == 1)
        return self.say("ask_neighbour", side=self.wording.relation(side), b=self.noun(marks).one), names.pop()

    def what_is_there(self) -> Asked:
        side = self.pick(list(OPPOSITE))
        names = {thing.name for thing in self.layout.things if toward(side, thing) > OFF_CENTRE}
        self.require(len(names) == 1)
        return self.say("ask_spot", spot=self.wording.spot(side)), names.pop()

    def how_many(self) -> Asked:
        if self.rng.random() < 0.2:
            return self.say("ask_count", plural=self.wording.noun(self.lacking()).many), "0"
        things = self.group()
        self.require(len(things) <= MOST_COUNTED and (len(things) > 1 or self.rng.random() < 0.3))
        return self.say("ask_count", plural=self.noun(things).many), str(len(things))

    def is_the_count(self) -> Asked:
        things = self.group()
        wrong = self.other_count(len(things))
        self.require(1 < len(things) <= MOST_COUNTED and wrong > 1)
        number, answer = self.yes_or_no(*self.wording.numbers(len(things), wrong))
        return self.say("ask_count_is", n=number, plural=self.noun(things).many), answer

    def is_larger(self) -> Asked:
        these, those, nouns = self.two_groups()
        side, answer = self.yes_or_no(*self.size_between(these, those))
        return self.say("ask_larger", side=side, **nouns), answer

    def what_colour(self) -> Asked:
        things = self.group()
        self.require(things[0].colour and len({thing.colour for thing in things}) == 1)
        rule = "ask_clothes" if things[0].name == PERSON else "ask_colour"
        return self.say(rule, a=self.noun(things).one), str(things[0].colour)

    def is_there(self, name: str, answer: str) -> Asked:
        noun = self.wording.noun(name)
        return self.say("ask_presence", a=noun.one, plural=noun.many), answer

    def where(self) -> Asked:
        self.require(self.layout.scene != Layout.scene)
        return self.say("ask_scene"), self.layout.scene
