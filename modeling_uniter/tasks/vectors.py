"""Running a model over a table's texts alone, its photos alone, or chosen pairs of them."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from ..data.examples import Examples
from ..data.sampler import cut_by_tokens
from ..model.losses import CONTRASTIVE_TEMPERATURE
from ..model.shortlist import shortlist_of
from ..processing.regions import Regions, pad_regions
from .collator import Collator
from .ranking import Shortlists, reranked, similarities
from .running import EVALUATION_TOKENS, Inputs, Network, forward, on_device, run_batches

Embed = Callable[[Inputs], torch.Tensor]


def photo_inputs(photos: Sequence[Regions]) -> Inputs:
    """The region inputs, with the detector's probabilities as `region_labels`: zeros for a photo that has none."""
    classes = max(0 if photo.class_probs is None else photo.class_probs.shape[1] for photo in photos)
    probs = [torch.zeros(len(p), classes) if p.class_probs is None else p.class_probs.float() for p in photos]
    return pad_regions(photos) | ({"region_labels": pad_sequence(probs, batch_first=True)} if classes else {})


def in_order(
    model: Network, lengths: np.ndarray, work: Callable[[np.ndarray], torch.Tensor], tokens: int = EVALUATION_TOKENS
) -> torch.Tensor:
    """One row of `work` for each of `lengths`, computed in batches of similar lengths."""
    batches = cut_by_tokens(lengths, tokens)
    rows = torch.cat(run_batches(model, batches, lambda places: work(places).float().cpu()))
    return rows[np.concatenate(batches).argsort()]


def embed_texts(model: Network, collator: Collator, examples: Examples, embed: Embed | None = None) -> torch.Tensor:
    """A row for each example: by default, its shortlist vector."""

    def work(rows: np.ndarray) -> torch.Tensor:
        return (embed or shortlist_of(model).text_vectors)(on_device(model, collator.text_inputs(examples, rows)))

    return in_order(model, collator.text_lengths(examples), work)


def embed_photos(
    model: Network, collator: Collator, examples: Examples, embed: Embed | None = None, photos: np.ndarray | None = None
) -> torch.Tensor:
    """A row for each of `examples.keys`, or for its places `photos`: by default, the shortlist vector."""
    chosen = np.arange(len(examples.keys)) if photos is None else photos

    def work(places: np.ndarray) -> torch.Tensor:
        return embed_regions(model, collator.photos(examples, chosen[places], class_probs=True), embed)

    return in_order(model, examples.catalog["num_regions"][chosen], work)


def embed_regions(model: Network, photos: Sequence[Regions], embed: Embed | None = None) -> torch.Tensor:
    return (embed or shortlist_of(model).photo_vectors)(on_device(model, photo_inputs(photos)))


def joint_scores(model: Network, inputs: Inputs) -> torch.Tensor:
    """The retrieval head's logit or, which is the same before fine-tuning, ITM's logit for a match."""
    return forward(model, inputs).logits[:, -1].float()


def score_pairs(
    model: Network, collator: Collator, examples: Examples, rows: np.ndarray, photos: np.ndarray, tokens: int
) -> torch.Tensor:
    def work(places: np.ndarray) -> torch.Tensor:
        regions = pad_regions(collator.photos(examples, photos[places]))
        return joint_scores(model, collator.text_inputs(examples, rows[places]) | regions)

    return in_order(
        model, collator.text_lengths(examples)[rows] + examples.catalog["num_regions"][photos], work, tokens
    )


def score_jointly(
    model: Network, collator: Collator, examples: Examples, lists: Shortlists, tokens: int = EVALUATION_TOKENS
) -> Shortlists:
    """The same candidates with the joint model's scores."""
    pairs, places = lists.pairs().unique(dim=0, return_inverse=True)  # the two directions share many
    rows, photos = pairs.numpy().T
    return lists.with_scores(score_pairs(model, collator, examples, rows, photos, tokens)[places])


def match_logits(model: Network, collator: Collator, examples: Examples) -> torch.Tensor:
    """Each text against the examples' one photo, scored as search would, and scaled for a softmax."""
    rows = np.arange(len(examples))

    def joint() -> torch.Tensor:
        return score_pairs(model, collator, examples, rows, np.zeros_like(rows), EVALUATION_TOKENS)

    if not (shortlist := shortlist_of(model)).is_fitted:
        return joint()
    scores = similarities(embed_texts(model, collator, examples), embed_photos(model, collator, examples))[:, 0]
    weight = shortlist.rerank_weight
    return (reranked(scores, joint(), weight) if weight else scores) / CONTRASTIVE_TEMPERATURE
