"""What both starters have in common: a dual encoder's cosines, measures of boxes, and the heads' vectors of labels."""

import torch
from torch import nn
from torch.nn import functional

from .additions import Addition, Pair, without_autocast
from .configuration_uniter import UniterConfig
from .packing import WHOLE_AREA, Embedded, PhotoInputs, TextInputs

# Part of the checkpoint format, as are the order and the scales of the measures.
COSINE_SCALE, EVEN_COSINE = 100.0, 0.1  # a cosine as a logit, and the one at which a match is as likely as not
REGION_SHARE = 0.25  # of the best region, beside the whole photo
OFFSET_SIZE, RANK_SIZE = 10, 17
TINY = 1e-4


def require_aligned_inputs(text: TextInputs, photo: PhotoInputs) -> None:
    given = {"text_features": text.text_features, "region_classes": photo.region_classes}
    if absent := [f"`{name}`" for name, value in given.items() if value is None]:
        raise ValueError(
            f"This model was trained with {' and '.join(absent)}, and would be wrong without. Its processor gives "
            f"all: `model(**processor(images=..., text=...))`. To withhold one on purpose, pass zeros."
        )


def seen_classes(photo: PhotoInputs, num_classes: int) -> tuple[torch.Tensor, torch.Tensor]:
    """B,K: which regions are neither padding nor masked. B,K,C: their classes, without the background, or zeros."""
    seen = photo.real() if photo.masked_regions is None else photo.real() & ~photo.masked_regions.bool()
    if photo.region_classes is None or not photo.region_classes.shape[2]:
        return seen, seen.new_zeros(*seen.shape, num_classes, dtype=torch.float32)
    if photo.region_classes.shape[2] != num_classes + 1:
        raise ValueError(f"`region_classes` must have this model's {num_classes + 1} classes.")
    return seen, photo.region_classes[..., 1:].float() * seen[..., None]


def whole_photo(photo: PhotoInputs) -> torch.Tensor:
    """B,D of unit length: the first region if it is the whole photo, or else the mean of the regions by size."""
    assert photo.region_features is not None and photo.region_positions is not None
    area = photo.region_positions[..., 6].float().clamp(min=1e-6) * photo.real()
    is_first = torch.arange(area.shape[1], device=area.device) == 0
    weights = torch.where(area[:, :1] >= WHOLE_AREA, is_first.float(), area)
    return functional.normalize((photo.region_features.float() * weights[..., None]).sum(1))


def cosines(text: TextInputs, photo: PhotoInputs) -> tuple[torch.Tensor, torch.Tensor]:
    """The dual encoder's, of the sentence with each region (B,K) and with the whole photo (B,1)."""
    assert text.text_features is not None and photo.region_features is not None
    looks, sentence = functional.normalize(photo.region_features.float(), dim=2), text.text_features.float()
    return (looks * sentence[:, None]).sum(2), (whole_photo(photo) * sentence).sum(1, keepdim=True)


class EvidenceInput(nn.Module):
    """Words gate the evidence, so that a product such as "left" times an offset is there to be learnt at once."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.hidden, self.gate, self.output = nn.Linear(inputs, size), nn.Linear(size, size), nn.Linear(size, size)

    def forward(self, evidence: torch.Tensor, part: Embedded, words: Embedded) -> torch.Tensor:
        """What to add to the tokens of `part`. A word gates its own evidence, and the whole sentence a region's."""
        if part is words:
            gates = self.gate(words.tokens)
        else:
            sentence = self.gate(words.slots().sum(1) / words.real.sum(1, keepdim=True).clamp(min=1) ** 0.5)
            gates = part.packed(sentence[:, None].expand(-1, part.real.shape[1], -1))
        return self.output(functional.gelu(self.hidden(part.packed(evidence))) * (1 + gates))


def prominence_of(places: torch.Tensor) -> torch.Tensor:
    """People speak of large things."""
    return (2 * (places[..., 4] + 1.2)).sigmoid()


def places_of(positions: torch.Tensor) -> torch.Tensor:
    centres = positions[..., :2] + positions[..., 2:4] - 1
    return torch.cat([centres, positions[..., 4:6], (positions[..., 6:].clamp(min=0) + TINY).log() / 2 + 1], 2)


def offsets(
    place: torch.Tensor, is_found: torch.Tensor | float, other: torch.Tensor, other_is_found: torch.Tensor
) -> torch.Tensor:
    gap = place - other
    clearance = gap[..., :2].abs() - place[..., 2:4] - other[..., 2:4]
    distance = gap[..., :2].abs().sum(2, keepdim=True)
    parts = [gap[..., :2], 2 * (6 * gap[..., :2]).tanh(), clearance, distance, gap[..., 4:], (4 * gap[..., 4:]).tanh()]
    return functional.pad(torch.cat(parts, 2), (0, 1), value=1) * is_found * other_is_found


def ranks(rivals: torch.Tensor, measures: torch.Tensor) -> torch.Tensor:
    """By each of four measures: how many rivals are ahead and behind, and the lead over their mean."""
    leads = measures[:, :, None] - measures[:, None]
    ahead = (rivals[..., None] * (-15 * leads).sigmoid()).sum(2)
    count = rivals.sum(2, keepdim=True)
    mean_lead = (rivals[..., None] * leads).sum(2) / (count + 0.1)
    behind = (count - ahead).clamp(min=0)
    return torch.cat(
        [ahead.log1p(), behind.log1p(), (-3 * ahead).exp() - (-3 * behind).exp(), 2 * mean_lead, count.log1p()], 2
    )


class AnswerVectors(Addition):
    """The text tower's vector of each answer, and the log of its frequency."""

    name, entry, tasks = "answer_vectors", "aligned", ("vqa",)

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.vectors = nn.Parameter(torch.zeros(config.num_labels, config.region_feature_size))
        self.priors = nn.Parameter(torch.zeros(config.num_labels))


class LabelScore(Addition):
    """A linear probe on the whole photo and the sentence, which starts from the labels' own names."""

    name, entry, tasks = "label_score", "aligned", ("classification",)

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.probe = nn.Linear(2 * config.region_feature_size, config.num_labels)

    @staticmethod
    def features(pair: Pair) -> torch.Tensor:
        photo, text = whole_photo(pair.photo), pair.text.text_features
        return torch.cat([photo, torch.zeros_like(photo) if text is None else text.float()], 1)

    def amend(self, logits: torch.Tensor, pair: Pair, model: nn.Module) -> torch.Tensor:
        if pair.photo.region_features is None:
            return logits
        with without_autocast(logits):
            return logits + self.probe(self.features(pair).to(self.probe.weight.dtype)).to(logits.dtype)
