"""Matching labels as people type them to a model's label names."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping


def plain_label(label: str) -> str:
    """A label without regard to case or spacing; `2.0` is `2`."""
    label = unicodedata.normalize("NFC", " ".join(label.split())).casefold()
    return re.sub(r"^(-?\d+)\.0+$", r"\1", label)


def merge_spellings(labels: Iterable[str]) -> Counter[str]:
    """How often each label occurs, under the most frequent of its spellings."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for label, count in Counter(labels).items():
        spellings[plain_label(label)][label] = count
    return Counter({counts.most_common(1)[0][0]: counts.total() for counts in spellings.values()})


def label_indices(id2label: Mapping[int, str]) -> dict[str, int]:
    """Plain labels to their indices."""
    return {plain_label(name): index for index, name in sorted(id2label.items(), reverse=True)}
