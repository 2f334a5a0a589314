"""Where in a hit the query's things are."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import TypedDict

import torch
from torch.nn import functional

from ..inference.words import Words, typed_words, word_classes
from ..model.linear_path import WHOLE_AREA
from ..model.transport import word_region_alignment
from ..processing.regions import Regions
from ..processing.text_layout import cut_text
from ..tasks.running import forward
from .index_model import IndexModel

SURELY_NAMED, SURELY_SEEN = 0.5, 0.4
MOST_BOXES = 3  # where they are only the likeliest


class Found(TypedDict):
    box: list[float]
    words: str


@torch.no_grad()
def point(model: IndexModel, text: str, vector: torch.Tensor, photos: Sequence[Regions]) -> list[list[Found]]:
    encoder = getattr(model.network, "uniter", None)  # an export has only its graph
    if not photos or not (encoder or model.network.config.is_aligned):
        return [[] for _ in photos]
    if not model.network.config.is_aligned:
        return _transported(model, text, photos)
    named = named_classes(model, text)
    return [_of_classes(named, photo) or _best_fitting(text, vector, photo) for photo in photos]


def named_classes(model: IndexModel, text: str) -> dict[int, str]:
    """The detector's classes that the text names, each with the first words that name it."""
    if (encoder := getattr(model.network, "uniter", None)) is None:
        return {}
    words, places = _words(model, text), defaultdict[int, list[int]](list)
    for word, label in (word_classes(encoder, words.ids, words.pieces) > SURELY_NAMED).nonzero().tolist():
        if not places[label] or places[label][-1] == word - 1:
            places[label].append(word)
    return {label + 1: " ".join(words.typed[word] for word in its) for label, its in places.items()}


def _words(model: IndexModel, text: str) -> Words:
    text = unicodedata.normalize("NFC", cut_text(text))
    return typed_words(text, model.processor.tokenizer, model.network.config.max_position_embeddings)


def _of_classes(named: dict[int, str], photo: Regions) -> list[Found]:
    if not named or photo.class_probs is None:
        return []
    sureness, best = photo.class_probs[:, list(named)].max(1)
    words = list(named.values())
    return [_found(photo, region, words[best[region]]) for region in (sureness > SURELY_SEEN).nonzero()[:, 0].tolist()]


def _best_fitting(text: str, vector: torch.Tensor, photo: Regions) -> list[Found]:
    """For a thing that the detector does not know: the part that the dual encoder finds most like the text."""
    cosines = functional.normalize(photo.features.float()) @ vector
    return [_found(photo, int((cosines - (photo.positions[:, 6] >= WHOLE_AREA).float()).argmax()), text)]


def _transported(model: IndexModel, text: str, photos: Sequence[Regions]) -> list[list[Found]]:
    """The paper's alignment: each word goes to the region that takes most of it. The closest pairs are shown."""
    words, inputs, found = _words(model, text), model.inputs(text, list(photos)), []
    encoded = forward(model.network.uniter, inputs)
    alignment = word_region_alignment(
        encoded.text_hidden_state, encoded.region_hidden_state, None, inputs["region_mask"]
    )
    means = functional.normalize(words.pieces, p=1)
    for photo, plan, cost in zip(photos, means @ alignment.plan.cpu(), means @ alignment.cost.cpu(), strict=True):
        its_words: dict[int, list[int]] = defaultdict(list)
        for word, region in enumerate(plan.argmax(1).tolist()):
            its_words[region].append(word)
        leaders = sorted(its_words, key=lambda region: float(cost[its_words[region], region].min()))[:MOST_BOXES]
        found.append([_found(photo, r, " ".join(words.typed[word] for word in its_words[r])) for r in leaders])
    return found


def _found(photo: Regions, region: int, words: str) -> Found:
    return {"box": [round(edge, 1) for edge in photo.boxes[region].tolist()], "words": words}
