"""Running a model over a table's texts alone, its photos alone, or chosen pairs of them."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from ..data.examples import Examples
from ..data.sampler import cut_by_tokens
from ..model.losses import CONTRASTIVE_TEMPERATURE
from ..model.shortlist import Reranking, shortlist_of
from ..processing.regions import Regions, pad_regions
from .collator import Collator
from .recall import Shortlists
from .running import EVALUATION_TOKENS, Inputs, Network, forward, on_device, run_batches

Embed = Callable[[Inputs], torch.Tensor]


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
    return (embed or shortlist_of(model).photo_vectors)(on_device(model, pad_regions(photos, classes=True)))


def joint_scores(model: Network, inputs: Inputs) -> torch.Tensor:
    """The retrieval head's logit or, which is the same before fine-tuning, ITM's logit for a match."""
    return forward(model, inputs).logits[:, -1].float()


def score_pairs(
    model: Network, collator: Collator, examples: Examples, rows: np.ndarray, photos: np.ndarray, tokens: int
) -> torch.Tensor:
    def work(places: np.ndarray) -> torch.Tensor:
        regions = collator.photo_inputs(examples, photos[places])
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


def match_logits(
    model: Network, collator: Collator, examples: Examples, tokens: int = EVALUATION_TOKENS
) -> torch.Tensor:
    """Each text against its own photo, scored as search would, and scaled for a softmax among one photo's texts."""
    rows, photos, reranking = np.arange(len(examples)), examples.photos[:, 0], Reranking.of(model.config)

    def joint() -> torch.Tensor:
        return score_pairs(model, collator, examples, rows, photos, tokens)

    if reranking.replaces or not shortlist_of(model).is_fitted:
        return joint()
    scores = (embed_texts(model, collator, examples) * embed_photos(model, collator, examples)[photos]).sum(1)
    return (reranking(scores, joint()) if reranking.weight else scores) / CONTRASTIVE_TEMPERATURE
