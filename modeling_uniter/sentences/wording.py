"""Saying a fact in one of the many ways that people write it."""

import random
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

import yaml

NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve")
UPRIGHT_WORDS = {
    "top": {"end": "top", "other_end": "bottom", "half": "upper", "height": "higher", "way": "up", "low": "high"},
    "bottom": {"end": "bottom", "other_end": "top", "half": "lower", "height": "lower", "way": "down", "low": "low"},
}
# While a sentence is put together, these mark its nouns, and that it says more than boxes can show.
_START, _END, MORE = "\x02", "\x03", "\x04"
_MARKED = re.compile(f"{_START}(\\d)([^{_END}]*){_END}")
_CHOICE, _NAME = re.compile(r"\[([^\[\]]*)\]"), re.compile(r"\{(\w+)\}")


@cache
def word_lists(name: str) -> dict:
    text = Path(__file__).with_name(f"{name}.yaml").read_text(encoding="utf-8")
    return yaml.load(text, yaml.BaseLoader)  # it leaves "on" and "no" as words


class Noun(NamedTuple):
    one: str
    many: str

    @classmethod
    def parse(cls, text: str) -> "Noun":
        one, _, many = text.partition("/")
        return cls(one, many or re.sub(r"(?<=[^aeiou])y$", "ie", re.sub(r"(s|x|ch|sh)$", r"\1e", one)) + "s")

    def counted(self, count: int) -> str:
        return self.one if count == 1 else self.many

    def marked(self, number: int) -> "Noun":
        return Noun(*(f"{_START}{number}{form}{_END}" for form in self))


class Marked(NamedTuple):
    text: str
    spans: dict[int, tuple[int, int]]  # of each marked noun, by its number
    says_more: bool


def marked(sentence: str) -> Marked:
    """A sentence without its marks, and what they told."""
    text, spans = _tidy(sentence.replace(MORE, "")), dict[int, tuple[int, int]]()
    while noun := _MARKED.search(text):
        spans.setdefault(int(noun[1]), (noun.start(), noun.start() + len(noun[2])))
        text = text[: noun.start()] + noun[2] + text[noun.end() :]
    return Marked(text, spans, MORE in sentence)


class Wording:
    def __init__(self, rng: random.Random) -> None:
        self.rng, self.rules, nouns = rng, word_lists("wordings"), word_lists("nouns")
        self.synonyms, self.places = nouns["synonyms"], nouns["scenes"] + nouns["places"]

    def noun(self, name: str) -> Noun:
        known = self.synonyms.get(name, ())
        own = next((word for word in known if word.startswith(f"{name}/")), name)
        return Noun.parse(self.rng.choice(known) if known and self.rng.random() < 0.5 else own)

    def numbers(self, *counts: int) -> list[str]:
        """All as digits, or all as words."""
        as_digits = self.rng.random() < 0.3 or max(counts) >= len(NUMBERS)
        return [str(count) if as_digits else NUMBERS[count] for count in counts]

    def relation(self, side: str) -> str:
        if side in UPRIGHT_WORDS:
            return self.say("higher" if side == "top" else "lower")
        return self.say("side_of", side=side)

    def spot(self, side: str, start: str = "at") -> str:
        """Such as "on the left". `side` may also be "middle", or a corner such as "top left"."""
        end, _, across = side.partition(" ")
        return self.say(f"{start}_{'corner' if across else side}", side=across or side, **UPRIGHT_WORDS.get(end, {}))

    def coloured(self, is_person: bool, noun: str, colour: str) -> str:
        return self.say("dressed" if is_person else "coloured", a=noun, colour=colour)

    def typed(self, text: str) -> str:
        return f"{text[0].upper()}{text[1:]}." if self.rng.random() < 0.15 else text

    def say(self, rule: str, **slots: str) -> str:
        return _tidy(self._expand(self.rng.choice(self.rules[rule]), {"more": MORE, "is": "is", **slots}))

    def _expand(self, text: str, slots: Mapping[str, str]) -> str:
        def filled(name: re.Match[str]) -> str:
            if name[1] in slots:  # it may be a user's class name, so it is not read as a wording
                return slots[name[1]]
            return self._expand(self.rng.choice(self.rules[name[1]]), slots)

        return _NAME.sub(filled, _CHOICE.sub(lambda options: self.rng.choice(options[1].split("|")), text))


def _tidy(text: str) -> str:
    text = re.sub(r" (?=[,;:.?]|'s)", "", " ".join(text.split()))
    text = re.sub(r"\b(shown|visible|pictured|right) \1\b", r"\1", text)
    return re.sub(rf"\ba (?=(?:{_START}\d)?[aeiou])", "an ", text)
