"""A true statement about a layout, and a false one in the same words."""

from collections.abc import Callable, Mapping, Sequence

from .speaker import OPPOSITE, UPRIGHT_WORDS, Speaker, toward
from .wording import Noun, word_lists

Contrast = tuple[str, str]

MOST_COUNTED = 10
OFF_CENTRE, FAR_APART, LARGE, SMALL = 0.12, 0.3, 0.25, 0.02


class Statements(Speaker):
    def of_kind(self, kind: str) -> Contrast:
        ways: dict[str, Sequence[Callable[[], Contrast]]] = {
            "place": [*[self.side_by_side] * 7, self.in_a_spot, self.in_a_spot, self.distance],
            "number": [*[self.exactly] * 8, self.vaguely, self.vaguely, self.bounded, self.two_counts, self.more],
            "size": [self.larger, self.large],
            "colour": [self.colour],
            "presence": [self.presence],
            "absence": [self.absence],
        }
        return self.pick(ways[kind])()

    def contrast(self, fact: str, slots: Mapping[str, str], **changes: str) -> Contrast:
        return self.wording.contrast(fact, {"scene": self.layout.scene, **slots}, changes)

    def side_by_side(self) -> Contrast:
        these, those, nouns = self.two_groups()
        side = self.side_between(these, those)

        def words(side: str) -> dict[str, str]:
            if side in UPRIGHT_WORDS:
                return {"side": self.relation(side), **UPRIGHT_WORDS[side]}
            return {"side": side, "other": OPPOSITE[side]}

        wrong = {"a": nouns["b"], "b": nouns["a"]} if self.rng.random() < 0.25 else words(OPPOSITE[side])
        return self.contrast("upright" if side in UPRIGHT_WORDS else "across", nouns | words(side), **wrong)

    def in_a_spot(self) -> Contrast:
        things = self.group()
        noun, sides = self.noun(things), [s for s in OPPOSITE if all(toward(s, one) > OFF_CENTRE for one in things)]
        if len(sides) == 2 and self.rng.random() < 0.3:
            right, wrong = (
                f"{sides[1]} {sides[0]}",
                self.pick([f"{OPPOSITE[sides[1]]} {sides[0]}", f"{sides[1]} {OPPOSITE[sides[0]]}"]),
            )
        elif sides:
            right = self.pick(sides)
            wrong = (
                "middle" if self.rng.random() < 0.15 and toward(right, things[0]) > 2 * OFF_CENTRE else OPPOSITE[right]
            )
        else:
            self.require(all(abs(one.x - 0.5) < OFF_CENTRE / 2 and abs(one.y - 0.5) < OFF_CENTRE for one in things))
            right, wrong = "middle", self.pick(["left", "right"])
        slots = {"a": noun.one, "spot": self.spot(right)}
        if 1 < len(things) <= MOST_COUNTED:
            return self.contrast("spots", slots | self.counted(noun, len(things))[0], spot=self.spot(wrong))
        return self.contrast("spot", slots, spot=self.spot(wrong))

    def distance(self) -> Contrast:
        these, those, nouns = self.two_groups()
        gaps = [one.gap_to(other) for one in these for other in those]
        self.require(max(gaps) < 0.03 or min(gaps) > FAR_APART)
        right, wrong = ("near", "far") if max(gaps) < FAR_APART else ("far", "near")
        return self.contrast("distance", nouns | {"side": self.say(right)}, side=self.say(wrong))

    def counted(self, noun: Noun, *counts: int) -> list[dict[str, str]]:
        """The slots that agree with each count."""
        self.require(counts[0] <= MOST_COUNTED)
        slots = []
        for count, number in zip(counts, self.wording.numbers(*counts), strict=True):
            many = self.say(f"many_{count if count < 4 else 'n'}", a=noun.one, plural=noun.many, n=number)
            agreeing = {"things": noun.counted(count), "is": "is" if count == 1 else "are"}
            slots.append({"n": number, "many": many, "plural": noun.many} | agreeing)
        return slots

    def exactly(self) -> Contrast:
        things = self.group()
        self.require(len(things) > 1 or self.rng.random() < 0.2)  # most things come alone
        right, wrong = self.counted(self.noun(things), len(things), self.other_count(len(things)))
        return self.contrast("count", right, **wrong)

    def vaguely(self) -> Contrast:
        things = self.group()
        noun, count = self.noun(things), len(things)
        self.require(count > 2 or (count == 1 and self.rng.random() < 0.3))
        right, wrong = ("many_1", self.pick(["several", "several", "crowd"])) if count == 1 else ("several", "many_1")
        if count > 6 and self.rng.random() < 0.6:
            right, wrong = "crowd", self.pick(["few", "many_1", "many_2"])

        def slots(rule: str) -> dict[str, str]:
            return {"amount": self.say(rule, a=noun.one, plural=noun.many), "is": "is" if rule == "many_1" else "are"}

        return self.contrast("amount", slots(right), **slots(wrong))

    def bounded(self) -> Contrast:
        things = self.group()
        bound = self.other_count(len(things))
        self.require(bound > 1)
        over = self.pick([self.say("over"), "at least"])
        right, wrong = (over, self.say("under")) if len(things) > bound else (self.say("under"), over)
        return self.contrast("bound", self.counted(self.noun(things), bound)[0] | {"bound": right}, bound=wrong)

    def two_counts(self) -> Contrast:
        these, those, _ = self.two_groups()
        self.require(len(these) + len(those) > 2)
        right, wrong = self.counted(self.noun(these), len(these), self.other_count(len(these)))
        (other,) = self.counted(self.noun(those), len(those))
        return self.contrast("counts", right | {"m": other["n"], "others": other["things"]}, **wrong)

    def more(self) -> Contrast:
        these, those, _ = self.two_groups()
        self.require(len(these) != len(those))
        right, wrong = ("more", "fewer") if len(these) > len(those) else ("fewer", "more")
        slots = {"plural": self.noun(these).many, "other_plural": self.noun(those).many, "is": "are"}
        return self.contrast("more", slots | {"more": right}, more=wrong)

    def larger(self) -> Contrast:
        these, those, nouns = self.two_groups()
        right, wrong = self.size_between(these, those)
        return self.contrast("larger", nouns | {"side": right}, side=wrong)

    def large(self) -> Contrast:
        things = self.group()
        self.require(all(one.area > LARGE for one in things) or all(one.area < SMALL for one in things))
        right, wrong = ("large", "small") if things[0].area > LARGE else ("small", "large")
        return self.contrast("size", {"a": self.noun(things).one, "side": self.say(right)}, side=self.say(wrong))

    def colour(self) -> Contrast:
        things = self.group()
        self.require(all(thing.colour for thing in things))
        thing, taken = self.pick(things), {thing.colour for thing in things}
        text = self.coloured(thing, self.noun([thing]).one, "\0")
        wrong = self.pick([colour for colour in word_lists("nouns")["colours"] if colour not in taken])
        right, wrong = (text.replace("\0", str(colour)) for colour in (thing.colour, wrong))
        return self.contrast("colour", {"described": right}, described=wrong)

    def presence(self) -> Contrast:
        _, _, nouns = self.two_groups()
        return self.contrast("presence", nouns, a=self.wording.noun(self.pick(self.layout.absent)).one)

    def absence(self) -> Contrast:
        present = self.group()
        others = [group for group in self.layout.groups.values() if group is not present]
        lacking, there = self.wording.noun(self.pick(self.layout.absent)), self.noun(present)
        beside = self.noun(self.pick(others)).one if others else self.layout.scene
        return self.contrast(
            "absence", {"a": lacking.one, "plural": lacking.many, "b": beside}, a=there.one, plural=there.many
        )
