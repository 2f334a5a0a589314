"""Searches of the kinds that people type, on the `val` photos that have boxes."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from modeling_uniter import SearchIndex, build_index
from modeling_uniter.sentences.layout import OPPOSITE

from .data import SIGLIP, Data, Line, Row

DEPTH = 20
# A model wrote these without sight of the rules of `uniter describe`, and those that the rules give were left out.
UNSEEN = json.loads(Path(__file__).with_name("unseen_wordings.json").read_text("utf-8"))
FORMS = {
    "place": r"(?P<a>.+) to the (?P<side>left|right) of (?P<b>.+)",
    "side": r"(?P<a>.+) on the (?P<side>left|right)",
    "absence": r"(?P<a>.+) (?:without any|with no|and no|but no) (?P<b>.+)",
    "at least": r"at least (?P<n>\w+) (?P<a>.+)",
    "at most": r"at most (?P<n>\w+) (?P<a>.+)",
    "both": r"(?P<a>.+) and (?P<b>.+)",
    "exactly": r"exactly (?P<n>\w+) (?P<a>.+)",
    "thing": r"(?P<a>.+)",
}


def reworded(text: str, turn: int) -> str:
    found, wordings = next((found, UNSEEN[name]) for name, form in FORMS.items() if (found := re.fullmatch(form, text)))
    slots = found.groupdict()
    return wordings[turn % len(wordings)].format(other=OPPOSITE.get(slots.get("side", "")), **slots)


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
