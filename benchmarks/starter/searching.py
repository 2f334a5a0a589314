"""Searches of the kinds that people type, on the `val` photos that have boxes."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np

from modeling_uniter import SearchIndex, build_index

from .data import SIGLIP, Data, Line, Row

DEPTH = 20
# For each of the file's forms, wordings and word orders that no rule of `uniter describe` gives; a test holds that.
UNSEEN_SEARCHES = {
    r"(?P<a>.+) to the (?P<side>left|right) of (?P<b>.+)": (
        "look {side} of {b} and you will find {a}",
        "{b}, flanked on the {side} by {a}",
        "{a} which occupies the space {side} of {b}",
        "beside {b}, over on its {side}, {a} turns up",
    ),
    r"(?P<a>.+) on the (?P<side>left|right)": (
        "look to the {side} for {a}",
        "{a} occupying the {side} of the snap",
        "the {side} is where {a} was photographed",
    ),
    r"(?P<a>.+) (?:without any|with no|and no|but no) (?P<b>.+)": (
        "no {b} wanted whatever, merely {a}",
        "{a}, so long as it has no {b} in it",
        "spare me the {b}, I want {a}",
        "{a} while {b} stay out of the snap",
    ),
    r"at least (?P<n>\w+) (?P<a>.+)": (
        "{a}, {n} of them or more altogether",
        "snaps that have {n} {a} at the very least",
    ),
    r"at most (?P<n>\w+) (?P<a>.+)": ("{a}, {n} of them at most altogether", "snaps that have no more than {n} {a}"),
    r"(?P<a>.+) and (?P<b>.+)": ("{b} turning up together with {a}", "one snap holding both {b} and {a}"),
    r"exactly (?P<n>\w+) (?P<a>.+)": (
        "I counted {n} {a} altogether",
        "{a}, {n} of them",
        "somebody photographed {n} {a}",
    ),
    r"(?P<a>.+)": ("somebody photographed {a}", "any snap that happens to have {a} in it"),
}


def reworded(text: str, turn: int) -> str:
    found, wordings = next((found, own) for form, own in UNSEEN_SEARCHES.items() if (found := re.fullmatch(form, text)))
    return wordings[turn % len(wordings)].format(**found.groupdict())


def searches(data: Data) -> Iterator[Line]:
    rows, photos = data.rows("coco/searches.jsonl", None), data.rows("coco/boxes.jsonl")
    store, keys = data.store("coco", photos), np.array([row["image"] for row in photos])
    index: SearchIndex = build_index(
        output_dir=data.work / "searched", regions={key: store[key] for key in keys.tolist()}
    )
    looks = data.looks(store, keys)

    def ours(text: str) -> list[str]:
        return [hit["image"] for hit in index.search(text, top_k=DEPTH)]

    @cache
    def cosines(text: str) -> np.ndarray:
        return (looks @ data.extractor.text_vectors([text])[0]).numpy()

    def theirs(text: str) -> list[str]:
        return keys[np.argsort(-cosines(text))[:DEPTH]].tolist()

    own, rival = _precisions(rows, ours), _precisions(rows, theirs)
    yield Line("Searches, mean of the kinds", len(rows), _mean(own), SIGLIP, _mean(rival))
    for kind in own:
        yield Line(f"Of them, {kind}", len(own[kind]), float(np.mean(own[kind])), SIGLIP, float(np.mean(rival[kind])))
    unseen = [row | {"text": reworded(row["text"], turn)} for turn, row in enumerate(rows)]
    own, rival = _precisions(unseen, ours), _precisions(unseen, theirs)
    yield Line("Searches in unseen wordings and word orders", len(rows), _mean(own), SIGLIP, _mean(rival))

    right = np.array([np.isin(keys, row["right"]) for row in rows])
    sure = np.array([np.isin(keys, [hit["image"] for hit in index.search(row["text"], top_k=None)]) for row in rows])
    fits = np.array([cosines(row["text"]) for row in rows])
    for test, axis in (("F1 of `--all`, over all hits", None), ("The same, as a mean over searches", 1)):
        best = max(_f1(fits > cut, right, axis) for cut in np.arange(0, 0.15, 0.005))
        yield Line(test, len(rows), _f1(sure, right, axis), f"{SIGLIP}, at its best threshold", best)


def _precisions(rows: Sequence[Row], search: Callable[[str], list[str]]) -> dict[str, list[float]]:
    found = defaultdict(list)
    for row in rows:
        are_right = np.isin(search(row["text"]), row["right"])
        precisions = are_right.cumsum() / np.arange(1, len(are_right) + 1)
        found[row["kind"]].append(100 * precisions[are_right].sum() / min(DEPTH, len(row["right"])))
    return found


def _mean(by_kind: dict[str, list[float]]) -> float:
    return float(np.mean([np.mean(values) for values in by_kind.values()]))


def _f1(said: np.ndarray, right: np.ndarray, axis: int | None) -> float:
    return float(np.mean(200 * (said & right).sum(axis) / (said.sum(axis) + right.sum(axis))))
