"""Before the first layer, words are bound to the regions that they name, and both learn the dual encoder's cosines.

A small Transformer does not find this binding by itself, and without it learns neither place nor number.
"""

import inspect
from collections.abc import Collection

import torch
from torch import nn
from torch.nn import functional

from .addition import ENCODER, Addition, Pair
from .configuration_uniter import UniterConfig
from .evidence import REGION_EVIDENCE, WORD_EVIDENCE, Scene, evidence, places_of
from .inputs import PhotoInputs, TextInputs
from .layers import without_autocast
from .linear_path import WHOLE_AREA
from .packing import Embedded, tokens_of

# Part of the checkpoint format.
WINDOW = 5  # tokens; a name may be split into several, or be two words
NAMING_SHARPNESS, NAMING_COSINE = 30.0, 0.65
USUAL_COSINE, COSINE_SPREAD = 0.08, 0.025


def takes_aligned_inputs(head: type[nn.Module]) -> bool:
    """A user's own head need not."""
    return {"text_features", "region_classes"} <= inspect.signature(head.forward).parameters.keys()


def require_aligned_inputs(text: TextInputs, photo: PhotoInputs) -> None:
    given = {"text_features": text.text_features, "region_classes": photo.region_classes}
    if absent := [f"`{name}`" for name, value in given.items() if value is None]:
        raise ValueError(
            f"This model was trained with {' and '.join(absent)}, and would be wrong without. Its processor gives "
            f"all: `model(**processor(images=..., text=...))`. To withhold one on purpose, pass zeros."
        )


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

    def forward(self, values: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        return self.output(functional.gelu(self.hidden(values)) * (1 + gates))


class Binding(Addition):
    name, entry, tasks, is_frozen = "binding", "aligned", (ENCODER,), False

    @classmethod
    def suits(cls, config: UniterConfig, tasks: Collection[str]) -> bool:
        return super().suits(config, tasks) and not config.is_grounded

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        size, classes = config.hidden_size, len(config.entries["aligned"]["classes"]) - 1
        self.context = nn.Sequential(nn.Linear(WINDOW * size, size // 2), nn.GELU(), nn.Linear(size // 2, size))
        self.classes = nn.Parameter(torch.zeros(classes, size))  # each class's name, as `meanings` gives it
        self.class_input = nn.Linear(size, size)
        self.word_input = EvidenceInput(WORD_EVIDENCE, size)
        self.region_input = EvidenceInput(REGION_EVIDENCE, size)

    def meanings(self, word_vectors: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        """B,T,H of unit length, from the word table's vectors."""
        words = functional.layer_norm(word_vectors, word_vectors.shape[2:]) * real[..., None]
        padded = functional.pad(words, (0, 0, WINDOW // 2, WINDOW // 2))
        windows = [tokens_of(padded[:, start : start + words.shape[1]], real) for start in range(WINDOW)]
        context = Embedded(self.context(torch.cat(windows, -1)), real).slots()
        return functional.normalize((words + context).float(), dim=2)

    @staticmethod
    def naming_logits(meanings: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
        with without_autocast(meanings):
            return NAMING_SHARPNESS * (meanings @ functional.normalize(classes.float()).T - NAMING_COSINE)

    def names(self, word_vectors: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        """B,T,C: how surely each word names each class."""
        return self.naming_logits(self.meanings(word_vectors, real), self.classes).sigmoid() * real[..., None]

    def scene(self, text: TextInputs, photo: PhotoInputs) -> Scene:
        """Without `region_classes` nothing is named, and with no or zero `text_features` all fits alike."""
        assert photo.region_positions is not None
        seen = photo.real() if photo.masked_regions is None else photo.real() & ~photo.masked_regions.bool()
        classes = seen.new_zeros(*seen.shape, len(self.classes), dtype=torch.float32)
        if photo.region_classes is not None and photo.region_classes.shape[2]:
            if photo.region_classes.shape[2] != len(self.classes) + 1:
                raise ValueError(f"`region_classes` must have this model's {len(self.classes) + 1} classes.")
            classes = photo.region_classes[..., 1:].float() * seen[..., None]
        fit, whole_fit = classes[..., 0] * 0, classes[:, :1, 0] * 0
        if text.text_features is not None:
            is_given = text.text_features.abs().sum(1, keepdim=True) > 0
            fit, whole_fit = (is_given * (cosine - USUAL_COSINE) / COSINE_SPREAD for cosine in cosines(text, photo))
        return Scene(seen, places_of(photo.region_positions.float()), classes, fit * seen, whole_fit * seen[:, :1])

    def join(self, pair: Pair, model: nn.Module) -> Pair:
        text, words, regions = pair.text, pair.words, pair.regions
        if words is None or regions is None:
            return pair
        if self.is_fed:
            require_aligned_inputs(text, pair.photo)
        table = model.get_submodule("embeddings.word_embeddings")
        vectors = text.inputs_embeds if text.input_ids is None else table(text.input_ids * words.real)
        assert vectors is not None
        names = self.names(vectors, words.real)
        with without_autocast(names):
            scene = self.scene(text, pair.photo)
            of_words, of_regions = evidence(names, scene)
            region_names = scene.classes @ functional.normalize(self.classes.float()) * vectors.shape[2] ** 0.5

        def packed(values: torch.Tensor, part: Embedded) -> torch.Tensor:
            return tokens_of(values, part.real).to(part.tokens.dtype)

        sentence = self.region_input.gate(words.slots().sum(1) / words.real.sum(1, keepdim=True).clamp(min=1) ** 0.5)
        region_gates = packed(sentence[:, None].expand(-1, regions.real.shape[1], -1), regions)
        to_regions = self.region_input(packed(of_regions, regions), region_gates)
        to_words = self.word_input(packed(of_words, words), self.word_input.gate(words.tokens))
        return pair._replace(
            words=words._replace(tokens=words.tokens + to_words),
            regions=regions._replace(
                tokens=regions.tokens + to_regions + self.class_input(packed(region_names, regions))
            ),
        )
