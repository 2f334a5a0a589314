"""Statements, referring phrases and questions about a layout."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import TypeVar

from .layout import CLEAR_LEAD, OPPOSITE, PERSON, Layout, Thing, leads, toward
from .wording import MORE, UPRIGHT_WORDS, Noun, Wording, marked, word_lists

T = TypeVar("T")
Pointing = tuple[str, Thing]
Asked = tuple[str, str]

KINDS = ("place", "number", "size", "colour", "presence", "absence")
TRIES = 4
MOST_COUNTED = 10
OFF_CENTRE = 0.12  # of the photo's side
CLEAR_RATIO = 1.6  # between areas
ABSENT_FOR_EACH = 2  # questions about a thing that a caption names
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
ANY = 99  # as many as there may be
LARGE, SMALL = 0.25, 0.02  # of the photo
SPOTS = (*["left", "right"] * 6, "top", "bottom", "middle", *map(" ".join, product(UPRIGHT_WORDS, ("left", "right"))))
RELATIONS = (*["left", "right"] * 2, "top", "bottom")
VAGUE = {"some": (2, ANY), "several": (3, ANY), "crowd": (6, ANY), "few": (1, 3)}
NOBODY = (
    ("nobody", "nobody", "no one", "no-one", "not a soul"),
    ("anybody", "anyone"),
    ("empty", "empty", "deserted", "unoccupied", "vacant"),
)
DRAWS = 24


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
        rarer = [self.in_the_middle, self.in_a_corner, self.in_order, self.by_landmark, self.by_landmark]
        ways: dict[str, Sequence[Callable[[Thing, list[Thing]], str]]] = {
            "place": [self.by_place] * 10 + rarer,
            "size": [self.by_size],
            "colour": [self.by_colour],
            "presence": [lambda thing, _: self.say("named_phrase", a=self.name(thing))],
        }
        return marked(self.pick(ways[kind])(target, rivals)).text, target

    def name(self, thing: Thing) -> str:
        """Its noun, at times with more than is needed."""
        noun = self.noun([thing]).one
        if thing.colour and self.rng.random() < 0.1:
            return self.wording.coloured(thing.name == PERSON, noun, thing.colour)
        return noun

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
        coloured = self.wording.coloured(target.name == PERSON, self.noun([target]).one, str(target.colour))
        return self.say("named_phrase", a=coloured)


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
        return self.written(*self.pick(ways[kind])())

    def about_mentions(self, usual: Sequence[str]) -> Iterator[Asked]:
        """People ask about a thing mostly where it is. So each of the `usual` nouns is also asked where it is not."""
        for name in sorted(self.layout.mentioned):
            yield self.written(*self.is_there(name, "yes"))
            for other in self.rng.choices(usual, k=ABSENT_FOR_EACH):
                if self.layout.things_called(other) == []:
                    counting = self.say("ask_count", plural=self.wording.noun(other).many), "0"
                    yield self.written(*(counting if self.rng.random() < 0.2 else self.is_there(other, "no")))

    def written(self, worded: str, answer: str) -> Asked:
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


@dataclass(frozen=True)
class Claim:
    """There are from `least` to `most` of a thing. Its `relation` is to the thing of the next claim."""

    name: str
    least: int = 1
    most: int = ANY
    spot: str | None = None
    relation: str | None = None  # a side, "more" or "or"
    quality: str | None = None  # a colour, "large" or "small"


Claims = tuple[Claim, ...]


def holds(claims: Claims, layout: Layout) -> bool | None:
    """None where the layout leaves it open. A place holds if it does for every thing of the name."""
    pairs = zip(claims, [*claims[1:], None], strict=True)
    verdicts = [_holds(claim, other, layout) for claim, other in pairs]
    return False if False in verdicts else None if None in verdicts else True


def _holds(claim: Claim, other: Claim | None, layout: Layout) -> bool | None:
    if claim.least == 0 and claim.most == ANY:
        return True
    if other and claim.relation == "or":
        verdicts = [_holds(Claim(one.name), None, layout) for one in (claim, other)]
        return True if True in verdicts else None if None in verdicts else False
    if (things := layout.things_called(claim.name)) is None:
        is_plain = claim.most in (0, ANY) and claim.least < 2 and not (claim.spot or claim.relation or claim.quality)
        return claim.most > 0 if is_plain and claim.name in layout.mentioned else None
    if claim.most == 0:
        return not any(_is_in(claim.spot, thing) for thing in things)
    if not claim.least <= len(things) <= claim.most or not all(_is_in(claim.spot, thing) for thing in things):
        return False
    if other and claim.relation:
        if (others := layout.things_called(other.name)) is None:
            return None
        if not others:
            return False
        if not (len(things) > len(others) if claim.relation == "more" else leads(claim.relation, things, others)):
            return False
    return _has_quality(claim.quality, things) if claim.quality else True


def _is_in(spot: str | None, thing: Thing) -> bool:
    if spot == "middle":
        return abs(thing.x - 0.5) < 1.5 * CLEAR_LEAD and abs(thing.y - 0.5) < 3 * CLEAR_LEAD
    return all(toward(side, thing) > CLEAR_LEAD for side in (spot or "").split())


def _has_quality(quality: str, things: Sequence[Thing]) -> bool | None:
    if quality in ("large", "small"):
        sizes = {"large" if thing.area > LARGE else "small" if thing.area < SMALL else None for thing in things}
    else:
        sizes = {thing.colour for thing in things}
    return True if quality in sizes else None if None in sizes else False


class Drawer:
    """Claims of one form about some names, whose numbers and places are drawn blindly. `near` guides the numbers."""

    def __init__(self, rng: random.Random, near: Callable[[str], int]) -> None:
        self.rng, self.near = rng, near

    def forms(self, kind: str) -> list[Callable[[str, str, str], Claims]]:
        forms: dict[str, list[Callable[[str, str, str], Claims]]] = {
            "place": [*[self.related] * 8, *[self.placed] * 5, self.placed_and_more, self.clear],
            "number": [
                *[self.exactly] * 6,
                *[self.bounded] * 4,
                *[self.vaguely] * 2,
                *[self.two_counts] * 3,
                self.compared,
            ],
            "size": [lambda a, *_: (Claim(a, quality=self.rng.choice(["large", "small"])),)],
            "colour": [lambda a, *_: (Claim(a, quality=self.rng.choice(word_lists("nouns")["colours"])),)],
            "presence": [
                *[lambda a, *_: (Claim(a),)] * 6,
                *[lambda a, b, _: (Claim(a), Claim(b))] * 5,
                lambda *names: tuple(map(Claim, names)),
                lambda a, b, _: (Claim(a, relation="or"), Claim(b, 0)),
            ],
            "absence": [
                *[lambda a, *_: (Claim(a, 0, 0),)] * 2,
                *[lambda a, b, _: (Claim(b), Claim(a, 0, 0))] * 8,
                lambda a, b, _: (self.counted(b), Claim(a, 0, 0)),
                lambda a, b, c: (Claim(b), Claim(c), Claim(a, 0, 0)),
                lambda a, b, c: (Claim(b), Claim(a, 0, 0), Claim(c, 0, 0)),
            ],
        }
        return forms[kind]

    def number(self, name: str) -> int:
        return min(max(self.near(name) + self.rng.choice([-2, -1, -1, 0, 0, 0, 1, 1, 2]), 1), MOST_COUNTED + 2)

    def counted(self, name: str) -> Claim:
        return Claim(name, number := self.number(name), number)

    def at_times_counted(self, name: str) -> Claim:
        return self.counted(name) if self.rng.random() < 0.12 else Claim(name)

    def exactly(self, a: str, *_: str) -> Claims:
        return (self.counted(a),)

    def bounded(self, a: str, *_: str) -> Claims:
        number = self.number(a)
        at_least, at_most = (max(number, 2), ANY), (1, max(number, 2))
        between = (number, number + self.rng.choice([1, 1, 2, 3]))
        return (Claim(a, *self.rng.choice([at_least] * 5 + [at_most] * 4 + [between])),)

    def vaguely(self, a: str, *_: str) -> Claims:
        return (Claim(a, *self.rng.choice(list(VAGUE.values()))),)

    def two_counts(self, a: str, b: str, _: str) -> Claims:
        first, second = (self.rng.choice([self.exactly] * 5 + [self.bounded])(name)[0] for name in (a, b))
        if self.rng.random() < 0.2:
            first = Claim(a)
        # Beside another thing, "at most two" takes in none.
        return first, replace(second, least=0) if second.least == 1 < second.most < ANY else second

    def compared(self, a: str, b: str, _: str) -> Claims:
        a, b = self.rng.sample([a, b], 2)
        return Claim(a, relation="more"), Claim(b)

    def placed(self, a: str, *_: str) -> Claims:
        return (replace(self.at_times_counted(a), spot=self.rng.choice(SPOTS)),)

    def placed_and_more(self, a: str, b: str, _: str) -> Claims:
        return *self.placed(a), self.rng.choice([Claim(b), Claim(b, 0, 0)])

    def clear(self, a: str, *_: str) -> Claims:
        return (Claim(a, 0, 0, self.rng.choice(SPOTS)),)

    def related(self, a: str, b: str, c: str) -> Claims:
        pair = replace(self.at_times_counted(a), relation=self.rng.choice(RELATIONS)), self.at_times_counted(b)
        return (*pair, self.rng.choice([Claim(c), Claim(c, 0, 0)])) if self.rng.random() < 0.06 else pair


class Statements(Speaker):
    def claims(self, kind: str) -> tuple[Claims, Claims]:
        """True ones, and false ones of the same form."""
        layout, rng = self.layout, self.rng
        there = rng.sample(self.present, len(self.present))
        lacking = [self.lacking() for _ in range(3)]
        drawer = Drawer(rng, lambda name: len(layout.groups.get(name, ())))
        form = self.pick(drawer.forms(kind))

        def drawn(truth: bool, is_there: bool) -> Claims:
            names = [*([] if is_there else lacking[:1]), *there, *lacking[1:], lacking[0]]
            if kind in ("presence", "absence") and is_there == (kind == "absence"):  # the others keep their places
                names = [there[-1], *there[:-1], *lacking] if is_there else [lacking[0], *there[1:], *lacking[1:]]
            self.require(there and len(names) > 2)
            found = (claims for _ in range(DRAWS) if holds(claims := form(*names[:3]), layout) is truth)
            claims = next(found, ())
            self.require(claims and len({claim.name for claim in claims}) == len(claims))
            return claims

        return drawn(True, kind != "absence"), drawn(False, kind != "presence")

    def of_kind(self, kind: str) -> tuple[str, str]:
        seed = self.rng.random()
        true, false = (said(claims, Wording(random.Random(seed))) for claims in self.claims(kind))
        return true, false


def said(claims: Claims, wording: Wording) -> str:
    return marked(Sayer(wording, claims, [wording.noun(claim.name) for claim in claims]).sentence()).text


class Sayer:
    """Puts claims into words. Each noun is marked with its claim's place, for `marked` to find."""

    def __init__(self, wording: Wording, claims: Claims, nouns: Sequence[Noun]) -> None:
        self.wording, self.rng, self.say, self.claims = wording, wording.rng, wording.say, claims
        self.nouns = [noun.marked(place) for place, noun in enumerate(nouns)]
        self.is_clause, self.verb = self.rng.random() < 0.3, "is"

    def sentence(self, ending: str = "") -> str:
        """`ending` follows the first part, and says more of it."""
        claims, rng = self.claims, self.rng
        absent = [place for place, claim in enumerate(claims) if claim.most == 0 and not claim.spot]
        leading = [p for p in range(len(claims)) if p not in absent and not (p and claims[p - 1].relation)]
        parts = [self.part(place) for place in leading]
        if ending and parts:
            parts[0] += f" {ending} {MORE}"
        link = self.say("then" if self.is_clause else "and")
        text = f" {link} ".join(rng.sample(parts, len(parts)) if claims[0].spot else parts)
        if absent:
            text = self.with_absent(text, absent)
        text = self.say("where" if self.is_clause else "framed", claim=text, **{"is": self.verb})
        return self.wording.typed(text)

    @property
    def form(self) -> str:
        return "clause" if self.is_clause else "claim"

    def part(self, place: int) -> str:
        claim, noun = self.claims[place], self.nouns[place]
        if claim.relation in ("or", "more"):
            other = self.nouns[place + 1]
            slots = {"a": noun.one, "plural": noun.many, "b": other.one, "other_plural": other.many}
            if claim.relation == "more":
                return self.say(f"more_{self.form}", **slots)
            return self.say(f"thing_{self.form}", counted=self.say("either", **slots), **{"is": "is"})
        if claim.most == 0:
            self.is_clause, slots = False, {"none": noun.one, "nones": noun.many, "is": "is"}
            absent = self.say("absent_claim", **slots)
            return self.say("clear_claim", absent=absent, spot=self.wording.spot(str(claim.spot)))
        these, slots = self.counted(place)
        self.verb = slots["is"]
        if claim.relation in UPRIGHT_WORDS:
            sides = {"side": self.wording.relation(claim.relation), **UPRIGHT_WORDS[claim.relation]}
            return self.say(f"upright_{self.form}", these=these, those=self.counted(place + 1)[0], **slots, **sides)
        if claim.relation:
            sides = {"side": claim.relation, "other": OPPOSITE[claim.relation]}
            return self.say(f"across_{self.form}", these=these, those=self.counted(place + 1)[0], **slots, **sides)
        if claim.spot:
            spot = self.wording.spot(claim.spot)
            return self.say(f"spot_{self.form}", these=these, spot=spot, word=claim.spot, **slots)
        rule = "count_clause" if self.is_clause and claim.least == claim.most else f"thing_{self.form}"
        return self.say(rule, counted=these, **slots)

    def counted(self, place: int) -> tuple[str, dict[str, str]]:
        """Such as "at least three dogs", and the slots that agree with it."""
        claim, noun, rng = self.claims[place], self.nouns[place], self.rng
        least, most = claim.least, claim.most
        if claim.quality in ("large", "small"):
            noun = Noun(*(f"{MORE}{self.say(claim.quality)} {form}" for form in noun))
        elif claim.quality:
            noun = Noun(*(MORE + self.wording.coloured(claim.name == PERSON, form, claim.quality) for form in noun))
        if claim.name == PERSON and (least, most) == VAGUE["crowd"] and rng.random() < 0.3:
            return self.say("crowd_claim", crowd=Noun("crowd", "").marked(place).one), {"is": "is"}
        vague = [rule for rule, bounds in VAGUE.items() if bounds == (least, most) and rng.random() < 0.35]
        if (least, most) == (1, ANY) or vague:
            rule, numbers = next(iter(vague), "any_of"), (least, least)
        elif least == most:
            own = f"exactly_{least}"
            rule, numbers = own if own in self.wording.rules else "exactly_n", (least, least)
        elif most == ANY:
            rule, numbers = "at_least", (least, least - 1)
        elif least < 2 and (least == 0 or rng.random() < 0.9):
            rule, numbers = "at_most", (most, most + 1)
        else:
            rule, numbers = "one_or_next" if most == least + 1 else "between", (least, most)
        slots = dict(zip("nm", self.wording.numbers(*numbers), strict=True))
        slots |= {"a": noun.one, "plural": noun.many, "is": "is" if numbers[0] == 1 and not vague else "are"}
        slots |= {"things": noun.counted(numbers[0]), "others": noun.counted(numbers[1])}
        return self.say(rule, **slots), slots

    def with_absent(self, text: str, absent: list[int]) -> str:
        rng, first = self.rng, self.claims[0]
        link = f" {self.say('nor')} "
        slots = {"is": "is", "none": link.join(self.nouns[place].one for place in absent)}
        slots["nones"] = link.join(self.nouns[place].many for place in absent)
        rule = "absent"
        if [self.claims[place].name for place in absent] == [PERSON]:
            nobody, anybody, empty = (Noun(rng.choice(words), "").marked(absent[0]).one for words in NOBODY)
            slots |= {"nobody": nobody, "anybody": anybody}
            is_of_a_place = len(self.claims) == 2 and first == Claim(first.name) and first.name in self.wording.places
            if is_of_a_place and rng.random() < 0.35:
                self.is_clause = False
                return self.say("empty_claim", empty=empty, a=self.nouns[0].one, plural=self.nouns[0].many)
            rule = "nobody" if rng.random() < 0.3 else rule
        if not text:
            return self.say(f"{rule}_{self.form}", **slots)
        if rng.random() < 0.25:
            lead = self.say(f"{rule}_{rng.choice(['claim', 'claim', 'clause'])}", **slots)
            self.is_clause, only = True, "" if self.is_clause else self.say("only")
            return f"{lead} {self.say('then')} {only} {text}"
        return f"{text} {self.say('nobody_lacking' if rule == 'nobody' else 'lacking', **slots)}"
