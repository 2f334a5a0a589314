"""Which words of a text name which of the detector's classes, and a cheap stand-in for the text tower's vector."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn import functional

from modeling_uniter.sentences.layout import PERSON, TextVectors
from modeling_uniter.sentences.wording import NUMBERS, Noun, read_words, word_lists

WORDS = read_words(Path(__file__).with_name("words.yaml"))
NOUNS = word_lists("nouns")
MOST_IN_GIST = 8
COUNT_WORDS = {word: count for count in range(1, 13) for word in (NUMBERS[count], str(count))}
COUNT_WORDS |= {"single": 1, "lone": 1, "pair": 2, "couple": 2, "duo": 2, "both": 2, "trio": 3, "several": 4, "many": 8}
COUNT_WORDS |= dict.fromkeys(("no", "zero", "without"), 0)


class Mention(NamedTuple):
    start: int
    end: int
    classes: list[str]
    noun: Noun
    kind: str | None  # "man", "woman" or "child"


class Lexicon:
    def __init__(self, classes: Collection[str]) -> None:
        own = {name: [name, *NOUNS["synonyms"].get(name, ())] for name in [*classes, *NOUNS["people"]]}
        narrow = {name: WORDS["narrower"].get(name, []) for name in own}
        # For making sentences: two in three are synonyms, however many narrower words there are.
        self.synonyms = {
            name: (own[name][1:] or own[name]) * (len(narrow[name]) or 1) * 2 + narrow[name] * len(own[name])
            for name in own
        }
        self.classes: dict[str, list[str]] = defaultdict(list)
        self.nouns: dict[str, Noun] = {}
        meant = [(word, name) for name in own for word in own[name] + narrow[name]]
        meant += [(word, name) for word, names in WORDS["broader"].items() for name in names if name in own]
        for word, name in sorted(meant, key=lambda pair: "/" in pair[0]):
            for form in (noun := Noun.parse(word)):
                self.nouns[form] = noun
                self.classes[form] += {PERSON if name in NOUNS["people"] else name} - {*self.classes[form]}
        self.kinds = {form: kind for kind in NOUNS["people"] for word in own[kind] for form in Noun.parse(word)}
        self.pattern = re.compile(rf"\b({'|'.join(sorted(self.classes, key=len, reverse=True))})\b")

    def mentions(self, text: str) -> Iterator[Mention]:
        text = text.lower()
        for found in self.pattern.finditer(text):
            is_colour = found[0] == "orange" and re.match(
                r"[ -](?!to |on |is |and |in |at |with |[a-z]+ of )[a-z]", text[found.end() :]
            )
            if not is_colour:
                yield Mention(*found.span(), self.classes[found[0]], self.nouns[found[0]], self.kinds.get(found[0]))

    def gist(self, text: str, names: Mapping[str, str]) -> list[str]:
        """Its things with their numbers and colours, from a small fixed set. `names` undoes a renaming."""
        chunks, text = [], text.lower()
        for mention in self.mentions(text):
            name = names.get(mention.classes[0], mention.kind or mention.classes[0])
            before, after = text[: mention.start].split()[-3:], text[mention.end :].split()[:3]
            is_person = name in (PERSON, *NOUNS["people"])
            colour = next((word for word in (after if is_person else before) if word in NOUNS["colours"]), None)
            count = next((COUNT_WORDS[word] for word in reversed(before) if word in COUNT_WORDS), None)
            if colour:
                chunks.append(f"a person in a {colour} shirt" if is_person else f"a {colour} {name}")
            elif count is None:
                chunks.append(f"a {name}")
            else:
                chunks.append(
                    f"{NUMBERS[min(count, MOST_IN_GIST)] if count else 'no'} {self.nouns[name].counted(count)}"
                )
        return chunks or ["a photo of a room"]


def stand_in(chunks: Sequence[str], text_vectors: TextVectors, noise: torch.Tensor) -> torch.Tensor:
    """The text tower would take ten times as long as training itself on sentences that never repeat."""
    return functional.normalize(functional.normalize(text_vectors(chunks).mean(0), dim=0) + noise, dim=0)
