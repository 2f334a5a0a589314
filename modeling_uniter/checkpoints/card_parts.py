"""A card as its metadata entries and sections, so that ours can be renewed while those that a user edited stay."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Self

from huggingface_hub import CardData

from ..runtime.errors import refusals_as_mistakes
from ..runtime.identity import digest

OPENING = "#"  # the text before the first section
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$\n?", re.S | re.M)
_SEAL = re.compile(r"<!-- Written by modeling_uniter, which (.*?) -->\n*")
_SEAL_TEXT = "<!-- Written by modeling_uniter, which renews only the parts that nobody has edited: {} -->\n\n"
# The seal of format 1 has no digests, so the parts that go stale are known by their shape.
_FORMAT_1_PART = re.compile(
    r"(model-index|model_name|library_name|pipeline_tag|base_model):(?s:.*)"
    r"|(## (Use|Results|Training)|# UNITER( for `.*`)?|# Region features for UNITER)\n+"
    r"((It needs|It runs|Measured on|These weights|A \[UNITER]|[\d,]+ photos with|A row holds|little-endian"
    r"|The `uniter` commands|\| |!\[The curves).*\n+|(?>```python\n(?s:.*?)```\n*))*"
)


class Card:
    """`parts` holds the text of each under its first words, such as `license:` or `## Use`."""

    def __init__(self, text: str) -> None:
        front = _FRONT_MATTER.match(text)
        body = text[front.end() :] if front else text
        seal = _SEAL.search(body)
        self.is_sealed, self.parts = seal is not None, dict[str, str]()
        for entry in filter(None, re.split(r"^(?=[\w-]+:)", front[1] if front else "", flags=re.M)):
            self._add(entry.partition(":")[0].lstrip(OPENING) + ":", entry)
        opening, *sections = re.split(r"^(?=## )", _SEAL.sub("", body).lstrip("\n"), flags=re.M)
        self._add(OPENING, opening)
        for section in sections:
            self._add(section.partition("\n")[0].strip(), section)
        self.unedited = set(re.findall(r"\b[0-9a-f]{8}\b", seal[1])) if seal else set()
        if seal and not self.unedited:
            self.unedited = {fingerprint(part) for part in self.parts.values() if _FORMAT_1_PART.fullmatch(part)}

    @classmethod
    def read(cls, path: Path) -> Self:
        with refusals_as_mistakes(f"{path} must be saved as UTF-8"):
            return cls(path.read_text("utf-8-sig"))

    @classmethod
    def sealed(cls, text: str) -> Self:
        """A card that is all ours."""
        card = cls(text)
        card.is_sealed, card.unedited = True, set(card.fingerprints().values())
        return card

    def text(self) -> str:
        front = "".join(part for key, part in self.parts.items() if not key.startswith(OPENING))
        sections = [part for key, part in self.parts.items() if key.startswith(OPENING) and part]
        seal = _SEAL_TEXT.format(" ".join(self.own_fingerprints().values())) * self.is_sealed
        body = "".join(part if part.endswith("\n\n") else f"{part.rstrip()}\n\n" for part in sections)
        return (f"---\n{front}---\n\n" * bool(front) + seal + body).rstrip() + "\n"

    def write(self, path: Path) -> None:
        path.write_bytes(self.text().encode())

    def fingerprints(self) -> dict[str, str]:
        return {key: fingerprint(part) for key, part in self.parts.items() if part.strip()}

    def own_fingerprints(self) -> dict[str, str]:
        return {key: found for key, found in self.fingerprints().items() if found in self.unedited}

    def renew(self, key: str, text: str) -> bool:
        """Replace a part if it is there and still ours, and say whether it was."""
        if is_ours := key in self.own_fingerprints():
            self.parts[key] = text
            self.unedited.add(fingerprint(text))
        return is_ours

    def merge(self, newer: Self, last_written: Mapping[str, str]) -> Collection[str]:
        """Take the parts of `newer`, but for those edited here since `last_written`. Returns those edited in both."""
        here, there = self.fingerprints(), newer.fingerprints()
        edited = [key for key in here | there if here.get(key) != last_written.get(key)]
        self.parts = {key: (self if key in edited else newer).parts.get(key, "") for key in self.parts | newer.parts}
        self.is_sealed, self.unedited = newer.is_sealed, newer.unedited
        return [key for key in edited if there.get(key) not in (here.get(key), last_written.get(key))]

    def _add(self, key: str, part: str) -> None:
        while key in self.parts:
            key += " again"
        self.parts[key] = part


def metadata_entry(name: str, value: object) -> str:
    return CardData(**{name: value}).to_yaml() + "\n"  # type: ignore[arg-type]


def fingerprint(part: str) -> str:
    """Editors change line ends and indentation unasked."""
    return digest("".join(part.split()))[:8]
