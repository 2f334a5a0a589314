"""Statements: what they claim of each thing, whether that holds of a layout, and the many ways to say it."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product

from .layout import CLEAR_LEAD, OPPOSITE, PERSON, Layout, Thing, leads, toward
from .speakers import MOST_COUNTED, Speaker
from .wording import MORE, UPRIGHT_WORDS, Noun, Wording, marked, word_lists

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
        if not (
            others
            and (len(things) > len(others) if claim.relation == "more" else leads(claim.relation, things, others))
        ):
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
        bounds = (
            [(max(number, 2), ANY)] * 5 + [(1, max(number, 2))] * 4 + [(number, number + self.rng.choice([1, 1, 2, 3]))]
        )
        return (Claim(a, *self.rng.choice(bounds)),)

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
        text = f" {self.say('then' if self.is_clause else 'and')} ".join(
            rng.sample(parts, len(parts)) if claims[0].spot else parts
        )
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
            return self.say(
                "clear_claim", absent=self.say("absent_claim", **slots), spot=self.wording.spot(str(claim.spot))
            )
        these, slots = self.counted(place)
        self.verb = slots["is"]
        if claim.relation in UPRIGHT_WORDS:
            sides = {"side": self.wording.relation(claim.relation), **UPRIGHT_WORDS[claim.relation]}
            return self.say(f"upright_{self.form}", these=these, those=self.counted(place + 1)[0], **slots, **sides)
        if claim.relation:
            sides = {"side": claim.relation, "other": OPPOSITE[claim.relation]}
            return self.say(f"across_{self.form}", these=these, those=self.counted(place + 1)[0], **slots, **sides)
        if claim.spot:
            return self.say(
                f"spot_{self.form}", these=these, spot=self.wording.spot(claim.spot), word=claim.spot, **slots
            )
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
            rule, numbers = f"exactly_{least if least < 4 else 'n'}", (least, least)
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
            if (
                len(self.claims) == 2
                and first == Claim(first.name)
                and first.name in self.wording.places
                and rng.random() < 0.35
            ):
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
