"""A phrase that means one thing of a layout, as people point: mostly at large things, and in few words."""

from collections.abc import Callable, Sequence

from .layout import Thing
from .speaker import CLEAR_LEAD, OPPOSITE, UPRIGHT_WORDS, Speaker, leads, toward

Pointing = tuple[str, Thing]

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
        return self.pick(ways[kind])(target, rivals), target

    def name(self, thing: Thing) -> str:
        """Its noun, at times with more than is needed."""
        noun = self.noun([thing]).one
        return self.coloured(thing, noun, thing.colour) if thing.colour and self.rng.random() < 0.1 else noun

    def worded(self, target: Thing, rivals: Sequence[Thing], quality: str) -> str:
        is_far = quality in ("left", "right") and self.rng.random() < 0.12
        spot = self.say("far_side", side=quality) if is_far else self.spot(quality)
        slots = {"word": self.spot(quality, "extreme"), "spot": spot}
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
            side = self.relation(self.side_between([target], rivals))
            return self.say("peer_phrase", a=self.wording.noun(target.name).one, side=side)
        marks = self.pick([group for name, group in self.layout.groups.items() if name != target.name])

        def distance(thing: Thing) -> float:
            return min(max(thing.gap_to(mark), 0) + abs(thing.x - mark.x) / 2 for mark in marks)

        sides = [side for side in OPPOSITE if leads(side, [target], marks)]
        sides = [self.relation(side) for side in sides if all(leads(side, marks, [one]) for one in rivals)]
        is_nearest = distance(target) < 0.2 and all(distance(one) > distance(target) + 0.05 for one in rivals)
        side = self.pick(sides + [self.pick([self.say("near"), "with", "closest to"])] * 3 * is_nearest)
        return self.say("related_phrase", a=self.name(target), side=side, b=self.noun(marks).one)

    def by_colour(self, target: Thing, rivals: list[Thing]) -> str:
        self.require(target.colour and all(one.colour != target.colour for one in rivals))
        return self.say("named_phrase", a=self.coloured(target, self.noun([target]).one, str(target.colour)))
