"""Saying a fact in one of the many ways that people write it."""

import random
import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import yaml

NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve")
_CHOICE, _NAME = re.compile(r"\[([^\[\]]*)\]"), re.compile(r"\{(\w+)\}")


def read_words(path: Path) -> dict:
    return yaml.load(path.read_text(encoding="utf-8"), yaml.BaseLoader)  # it leaves "on" and "no" as words


@cache
def word_lists(name: str) -> dict:
    return read_words(Path(__file__).with_name(f"{name}.yaml"))


class Noun(NamedTuple):
    one: str
    many: str

    @classmethod
    def parse(cls, text: str) -> "Noun":
        one, _, many = text.partition("/")
        return cls(one, many or re.sub(r"(?<=[^aeiou])y$", "ie", re.sub(r"(s|x|ch|sh)$", r"\1e", one)) + "s")

    def counted(self, count: int) -> str:
        return self.one if count == 1 else self.many


class Wording:
    """`synonyms` gives the words for each class, in place of those of nouns.yaml."""

    def __init__(self, rng: random.Random, synonyms: Mapping[str, Sequence[str]] | None = None) -> None:
        self.rng, self.rules = rng, word_lists("wordings")
        self.synonyms = synonyms or word_lists("nouns")["synonyms"]

    def noun(self, name: str) -> Noun:
        known = self.synonyms.get(name, ())
        own = next((word for word in known if word.startswith(f"{name}/")), name)
        return Noun.parse(self.rng.choice(known) if known and self.rng.random() < 0.6 else own)

    def numbers(self, *counts: int) -> list[str]:
        """All as digits, or all as words."""
        as_digits = self.rng.random() < 0.3 or max(counts) >= len(NUMBERS)
        return [str(count) if as_digits else NUMBERS[count] for count in counts]

    def say(self, rule: str, **slots: str) -> str:
        return _tidy(self._expand(self.rng.choice(self.rules[rule]), slots, self.rng))

    def contrast(self, fact: str, slots: Mapping[str, str], changes: Mapping[str, str]) -> tuple[str, str]:
        """A statement, and the same wording with other slots."""
        is_claim, seed, has_capital = self.rng.random() < 0.55, self.rng.random(), self.rng.random() < 0.15
        start = f"{{{'framed' if is_claim else 'where'}}}"

        def worded(given: Mapping[str, str]) -> str:
            parts = {"claim": self.rules[f"{fact}_claim"], "clause": self.rules[f"{fact}_clause"]}
            text = _tidy(self._expand(start, {"is": "is", **given}, random.Random(seed), parts))
            return f"{text[0].upper()}{text[1:]}." if has_capital else text

        return worded(slots), worded({**slots, **changes})

    def _expand(
        self, text: str, slots: Mapping[str, str], rng: random.Random, parts: Mapping[str, list[str]] | None = None
    ) -> str:
        def filled(name: re.Match[str]) -> str:
            if name[1] in slots:  # it may be a user's class name, so it is not read as a wording
                return slots[name[1]]
            return self._expand(rng.choice((parts or {}).get(name[1]) or self.rules[name[1]]), slots, rng, parts)

        return _NAME.sub(filled, _CHOICE.sub(lambda options: rng.choice(options[1].split("|")), text))


def _tidy(text: str) -> str:
    text = re.sub(r" (?=[,;:])", "", " ".join(text.split()))
    text = re.sub(r"\b(shown|visible|pictured|right) \1\b", r"\1", text)
    return re.sub(r"\ba (?=[aeiou])", "an ", text)
