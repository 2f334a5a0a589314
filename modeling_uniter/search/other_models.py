"""Hits for what `ranking.Query` does not serve: a photo's texts, an export, and models of other kinds."""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch.nn import functional
from tqdm.auto import tqdm

from ..inference.words import Words, typed_words, word_classes
from ..model.binding import MatchScore
from ..model.packing import WHOLE_AREA, PhotoInputs, TextInputs
from ..model.shared_space import COSINE_SCALE, EVEN_COSINE, cosines
from ..model.transport import word_region_alignment
from ..processing.processing_uniter import cut_text
from ..processing.regions import Regions, pad_regions
from ..tasks.ranking import STEADY_HITS
from ..tasks.recall import DEPTH
from ..tasks.running import forward, on_device
from .gallery import Found
from .index_model import IndexModel

Pairs = Callable[[np.ndarray], tuple[list[str], np.ndarray, list[Regions]]]  # texts, their vectors and photos

SURELY_NAMED, SURELY_SEEN = 0.5, 0.4
MOST_BOXES = 3  # where they are only the likeliest


def depth_of(model: IndexModel, count: int, rerank: bool) -> int:
    if not (rerank and model.reranking.weight):
        return count
    return max(count, STEADY_HITS if model.network.config.is_aligned else DEPTH)


def judged(
    model: IndexModel, similarities: np.ndarray, pairs: Pairs, rerank: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The places, scores and matches of a pool, best first. `similarities` are those of its vectors, best first."""
    config, scores, joint, terms = model.network.config, torch.tensor(similarities), [], []
    for part in tqdm(np.array_split(np.arange(len(scores)), len(scores) // DEPTH + 1), "Scoring", leave=False, delay=2):
        joint.append(model.joint_scores(*(own := pairs(part))))
        if config.is_aligned and not config.is_grounded:
            terms.append(_first_odds(model, joint[-1], *own))
    joints = torch.cat(joint)
    if rerank and config.is_aligned:
        scores = joints if config.is_grounded else joints / COSINE_SCALE + EVEN_COSINE
    elif rerank and model.reranking.weight:
        scores[:DEPTH] = model.reranking(scores[:DEPTH], joints[:DEPTH])
    places = scores.argsort(descending=True, stable=True)
    odds = torch.cat(terms)[places].cummin(0).values if terms else joints[places]
    return places.numpy(), scores[places].numpy(), odds.sigmoid().numpy()


@torch.no_grad()
def _first_odds(
    model: IndexModel, joint: torch.Tensor, texts: list[str], vectors: np.ndarray, photos: list[Regions]
) -> torch.Tensor:
    """The first starter's joint score is no probability. Its best region, and what its Transformer adds, make one."""
    inputs = {"text_features": torch.from_numpy(vectors).float(), **pad_regions(photos)}
    best = cosines(TextInputs.of(inputs), PhotoInputs.of(inputs))[0].masked_fill(inputs["region_mask"] == 0, -1).amax(1)
    odds = 81.4 * best - 0.636 * torch.tensor([math.log(len(text.split())) for text in texts]) - 7.183
    if not MatchScore.is_on(model.network):  # an export
        return odds
    inputs = on_device(model.network, inputs)
    gains = joint - MatchScore.on(model.network)(TextInputs.of(inputs), PhotoInputs.of(inputs))[:, 0].cpu()
    return odds + 3 * (gains - 0.75).clamp(min=0)


@torch.no_grad()
def point(model: IndexModel, text: str, vector: np.ndarray, photos: Sequence[Regions]) -> list[list[Found]]:
    encoder = getattr(model.network, "uniter", None)  # an export has only its graph
    if not photos or model.network.config.is_grounded or not (encoder or model.network.config.is_aligned):
        return [[] for _ in photos]
    if not model.network.config.is_aligned:
        return _transported(model, text, photos)
    named = _named_classes(model, text)
    return [_of_classes(named, photo) or _best_fitting(text, vector, photo) for photo in photos]


def _named_classes(model: IndexModel, text: str) -> dict[int, str]:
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


def _best_fitting(text: str, vector: np.ndarray, photo: Regions) -> list[Found]:
    """For a thing that the detector does not know: the part that the dual encoder finds most like the text."""
    fits = functional.normalize(photo.features.float()) @ torch.from_numpy(vector)
    return [_found(photo, int((fits - (photo.positions[:, 6] >= WHOLE_AREA).float()).argmax()), text)]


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
