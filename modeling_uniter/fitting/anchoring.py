"""The anchored start: new weights begin fitted to the data, instead of at random."""

from collections.abc import Sequence

import numpy as np
import torch

from ..data.examples import Examples
from ..data.shards import cells_at
from ..model.modeling_uniter import UniterForPreTraining, UniterForVisualQuestionAnswering, UniterPreTrainedModel
from ..model.transfer import REGION_PROJECTION
from ..tasks.collator import Collator
from .fitter import Fitter
from .minimising import sample

MOST_PHOTOS, BOX_PHOTOS, MOST_ROWS = 4096, 256, 20_000
RIDGE = 0.1  # of a standardised feature's variance


class AnchoredStart(Fitter):
    @torch.no_grad()
    def before_training(self, model: UniterPreTrainedModel, collator: Collator, corpora: Sequence[Examples]) -> None:
        if not self.settings.get("anchored_start"):
            return
        if REGION_PROJECTION in model.new_weights:
            _centre_box_term(model, corpora[0])
            if isinstance(model, UniterForPreTraining):
                _anchor_region_projection(model, collator, corpora[0])
        if isinstance(model, UniterForVisualQuestionAnswering) and "vqa_output.3.bias" in model.new_weights:
            model.get_parameter("vqa_output.3.bias").copy_(answer_frequencies(collator, corpora[0]).logit())


def answer_frequencies(collator: Collator, examples: Examples) -> torch.Tensor:
    """Without them as a start, a short run is spent learning that most answers are rare."""
    rows = sample(len(examples), MOST_ROWS)
    parts = np.array_split(rows, len(rows) // 512 + 1)
    return (torch.stack([collator.labels(examples, part).sum(0) for part in parts]).sum(0) + 0.5) / (len(rows) + 1)


def _anchor_region_projection(model: UniterPreTrainedModel, collator: Collator, examples: Examples) -> None:
    """Ridge regression from region features to the IDF-weighted mean word embedding of the photo's captions."""
    photos = sample(len(examples.keys), MOST_PHOTOS)
    text, image = model.uniter.embeddings, model.uniter.img_embeddings
    targets = _caption_vectors(text.word_embeddings.weight.cpu(), collator, examples, photos)

    width = model.config.region_feature_size
    total, gram = torch.zeros(width, dtype=torch.float64), torch.zeros(width, width, dtype=torch.float64)
    cross, target_total = torch.zeros(width, targets.shape[1], dtype=torch.float64), torch.zeros_like(targets[0])
    count = 0
    for start in range(0, len(photos), 64):
        part = examples.read_photos(photos[start : start + 64])
        features = torch.cat([regions.features for regions in part]).double()
        wanted = targets[start : start + 64].repeat_interleave(torch.tensor([len(regions) for regions in part]), dim=0)
        total, target_total, count = total + features.sum(0), target_total + wanted.sum(0), count + len(features)
        gram += features.T @ features
        cross += features.T @ wanted
    mean = total / count
    covariance = gram / count - mean.outer(mean)
    penalty = RIDGE * covariance.diagonal().clamp(min=1e-4 * float(covariance.diagonal().mean()) + 1e-12)
    weight = torch.linalg.solve(covariance + penalty.diag(), cross / count - mean.outer(target_total / count)).T
    if weight.std() < 1e-9:  # all photos have the same words: there is nothing to anchor to
        return
    weight *= model.config.initializer_range / weight.std()  # a LayerNorm follows, so only the optimiser sees the scale

    image.img_linear.weight.copy_(weight)
    image.img_linear.bias.copy_(-weight @ mean)
    image.LayerNorm.load_state_dict(text.LayerNorm.state_dict())


def _centre_box_term(model: UniterPreTrainedModel, examples: Examples) -> None:
    """Uncentred, the box term is mostly what all boxes share, and places are told apart only after long training."""
    image, photos = model.uniter.img_embeddings, sample(len(examples.keys), BOX_PHOTOS)
    centre = torch.cat([regions.positions for regions in examples.read_photos(photos)]).mean(0)
    image.pos_linear.bias.copy_(-image.pos_linear.weight @ centre.to(image.pos_linear.weight))


def _caption_vectors(
    embeddings: torch.Tensor, collator: Collator, examples: Examples, photos: np.ndarray
) -> torch.Tensor:
    words: dict[int, list[int]] = {photo: [] for photo in photos.tolist()}
    rows = np.flatnonzero(np.isin(examples.photos[:, 0], photos))
    for photo, ids in zip(examples.photos[rows, 0].tolist(), cells_at(collator.tokens(examples), rows), strict=True):
        words[photo] += ids
    documents = torch.tensor([word for ids in words.values() for word in set(ids)], dtype=torch.long)
    rarity = ((len(photos) + 1) / (documents.bincount(minlength=len(embeddings)) + 0.5)).log()
    vectors = [rarity[ids] @ embeddings[ids].float() / rarity[ids].sum().clamp(min=1e-6) for ids in words.values()]
    return torch.stack(vectors).double()
