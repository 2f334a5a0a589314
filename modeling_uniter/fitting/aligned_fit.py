"""What a descendant of the starter needs for other data: a detector's classes, new answers, and a user's labels."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from ..data.examples import Examples
from ..model.addition import Pair
from ..model.aligned_scores import COSINE_SCALE, AnswerVectors, LabelScore
from ..model.binding import Binding
from ..model.configuration_uniter import Additions, UniterConfig
from ..model.inputs import PhotoInputs, TextInputs
from ..model.uniter_model import UniterModel, UniterPreTrainedModel
from ..processing.processing_uniter import UniterProcessor
from ..sentences.layout import plain_names
from ..tasks.collator import Collator
from .anchoring import answer_frequencies
from .fitter import Fitter
from .label_probe import fit_probe
from .minimising import sample

logger = logging.getLogger(__name__)

PROBED_ROWS, PROBED_TEXTS = 20_000, 4000
PART = 256


def name_vectors(encoder: UniterModel, processor: UniterProcessor, names: Sequence[str | None]) -> torch.Tensor:
    """What the binding makes of each class's name, and zeros for a class that nothing is to name."""
    words = processor.tokenizer([f"a {name or 'a'}" for name in names], padding=True, return_tensors="pt")
    ids, real = words["input_ids"].to(encoder.device), words["attention_mask"].bool().to(encoder.device)
    is_name = real & real.roll(-1, 1) & (torch.arange(ids.shape[1], device=ids.device) > 1)
    is_name[:, -1] = False
    meanings = Binding.on(encoder).meanings(encoder.get_input_embeddings()(ids), real)
    is_named = torch.tensor([name is not None for name in names], device=ids.device)
    return functional.normalize((meanings * is_name[..., None]).sum(1)) * is_named[:, None]


class AlignedFitter(Fitter):
    has_other_classes = False

    def entries(self, start: UniterConfig, config: UniterConfig, examples: Examples) -> Additions:
        if not start.is_aligned:
            return {}
        own = start.entries["aligned"]["classes"]
        classes = examples.regions.class_names or own
        self.has_other_classes = classes != own
        return {"aligned": {"classes": classes}}

    @torch.no_grad()
    def before_training(self, model: UniterPreTrainedModel, collator: Collator, corpora: Sequence[Examples]) -> None:
        processor = collator.processor
        if self.has_other_classes:
            names = plain_names(model.config.entries["aligned"]["classes"])[1:]
            Binding.on(model.uniter).classes.copy_(name_vectors(model.uniter, processor, names))
            model.new_weights = sorted({*model.new_weights, "uniter.binding.classes"})
        if AnswerVectors.is_on(model):
            vectors, priors = AnswerVectors.on(model).vectors, AnswerVectors.on(model).priors
            priors.copy_(priors.softmax(0).lerp(answer_frequencies(collator, corpora[0]).to(priors), 0.5).log())
            if new := (~vectors.any(1)).nonzero()[:, 0].tolist():
                logger.info("Encoding %d new answers.", len(new))
                vectors[new] = processor.text_features([model.config.labels[place] for place in new]).to(vectors)
        if LabelScore.is_on(model) and f"{LabelScore.name}.probe.weight" in model.new_weights:
            _start_labels(model, collator, corpora[0])


def _start_labels(model: UniterPreTrainedModel, collator: Collator, examples: Examples) -> None:
    logger.info("Fitting a probe on the dual encoder's vectors.")
    rows = np.sort(sample(len(examples), PROBED_ROWS if examples.is_empty("text") else PROBED_TEXTS))
    parts = (collator.inputs(examples, part) for part in np.array_split(rows, len(rows) // PART + 1))
    features = torch.cat([LabelScore.features(Pair(TextInputs.of(part), PhotoInputs.of(part))) for part in parts])
    names = collator.processor.text_features([f"a photo of {label}".replace("_", " ") for label in model.config.labels])
    guess = COSINE_SCALE * functional.pad(names, (0, names.shape[1]))
    probe = fit_probe(features, collator.labels(examples, rows), examples.photos[rows, 0], guess, model.config)
    LabelScore.on(model).probe.load_state_dict(probe)
    for weight in model.get_submodule("classifier").parameters():
        weight.zero_()
