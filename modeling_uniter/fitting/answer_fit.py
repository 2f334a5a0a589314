"""The fitters of VQA's two additions: the shortcut and the answer matcher."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from ..data.examples import Examples
from ..model.answer_matcher import HIDDEN_SIZE, LEADING_WORDS, AnswerMatcher, question_features
from ..model.configuration_uniter import Additions, UniterConfig
from ..model.inputs import PhotoInputs, TextInputs
from ..model.linear_path import LinearPath, SentenceEncoder
from ..model.uniter_model import UniterPreTrainedModel
from ..model.vqa_shortcut import VqaShortcut, modality_means
from ..tasks.collator import Collator
from ..tasks.running import on_device
from ..tasks.vectors import in_order
from .fitter import Figures, Fitter
from .minimising import block_scale, drop, minimise, sample

logger = logging.getLogger(__name__)

STANDARDISING_ROWS = 512
MOST_QUESTIONS = 65_536  # beyond them, a sample
BATCH, WEIGHT_DECAY = 128, 0.05
FIRST_RATE, LATER_RATE = 1e-3, 1e-4  # the first would undo what a trained matcher knows
INPUT_DROPOUT, HIDDEN_DROPOUT = 0.4, 0.3
BLOCK_LENGTHS = (20.0, 16.0, 10.0, 6.0)  # of the parts of `question_features`: the photo is easily memorised


class ShortcutFitter(Fitter):
    def entries(self, start: UniterConfig, config: UniterConfig, examples: Examples) -> Additions:
        is_inherited = "shortcut" in start.entries and start.task == config.task
        return {"shortcut": {}} if self.settings.get("vqa_shortcut", is_inherited) else {}

    @torch.no_grad()
    def before_training(self, model: UniterPreTrainedModel, collator: Collator, corpora: Sequence[Examples]) -> None:
        if not self.settings.get("anchored_start") or "shortcut.answers.3.weight" not in model.new_weights:
            return
        means = _for_sample(
            model, collator, corpora[0], STANDARDISING_ROWS, lambda *pair: modality_means(*model.uniter.embed(*pair))
        )
        spread = means.std(0, correction=0)
        VqaShortcut.on(model).standardiser.fit(means.mean(0), torch.where(spread > 1e-3, 1 / spread, 1.0))
        model.get_parameter("shortcut.answers.3.weight").zero_()  # a trained head starts with the same answers


class MatcherFitter(Fitter):
    def entries(self, start: UniterConfig, config: UniterConfig, examples: Examples) -> Additions:
        if self.settings.get("answer_epochs") and "linear_path" in start.entries:
            return {"linear_path": start.entries["linear_path"], "matcher": {"answers": config.labels_checksum}}
        if "matcher" in start.entries and start.task == config.task:
            logger.info("Leaving the start's answer matcher behind: `answer_epochs` is not set.")
        return {}

    def before_training(self, model: UniterPreTrainedModel, collator: Collator, corpora: Sequence[Examples]) -> None:
        if AnswerMatcher.is_on(model):
            _describe_answers(model, collator)
            _fit_matcher(model, collator, corpora[0], self.settings["answer_epochs"])

    def as_training_begins(
        self, model: UniterPreTrainedModel, examples: Examples, trains_vectors: bool
    ) -> Sequence[str]:
        """Beside a matcher that knows the training questions, the encoder's head would have little left to learn."""
        if AnswerMatcher.is_on(model):
            AnswerMatcher.on(model).rests_in_training = True
        return ()

    def after_training(self, model: UniterPreTrainedModel, figures: Figures) -> None:
        if AnswerMatcher.is_on(model):
            AnswerMatcher.on(model).rests_in_training = False


def _for_sample(
    model: UniterPreTrainedModel,
    collator: Collator,
    examples: Examples,
    most: int,
    compute: Callable[[TextInputs, PhotoInputs], torch.Tensor],
) -> torch.Tensor:
    rows = sample(len(examples), most)

    def work(places: np.ndarray) -> torch.Tensor:
        batch = on_device(model, collator.inputs(examples, rows[places]))
        return compute(TextInputs.of(batch), PhotoInputs.of(batch))

    return in_order(model, collator.text_lengths(examples)[rows], work)


@torch.no_grad()
def _fit_matcher(model: UniterPreTrainedModel, collator: Collator, examples: Examples, epochs: int) -> None:
    rows = sample(len(examples), MOST_QUESTIONS)
    features = _for_sample(model, collator, examples, MOST_QUESTIONS, partial(question_features, model))
    parts = np.array_split(rows, len(rows) // 512 + 1)
    targets = torch.cat([collator.labels(examples, part).to_sparse() for part in parts])
    matcher, generator = AnswerMatcher.on(model).cpu(), torch.Generator().manual_seed(0)

    layers = (matcher.hidden, matcher.meaning, matcher.gates, matcher.answers)
    if is_new := "matcher.answers.weight" in model.new_weights:
        size, centre = model.config.hidden_size, features.mean(0)
        blocks = (features - centre).split([size, LEADING_WORDS * size, size, size], dim=1)
        matcher.standardiser.fit(centre, torch.cat(list(map(block_scale, blocks, BLOCK_LENGTHS))))
        for layer in layers:
            layer.weight.uniform_(-1, 1, generator=generator).mul_(layer.in_features**-0.5)
            layer.bias.zero_()
        matcher.answers.weight.mul_(0.1)
        matcher.answers.bias.copy_(targets.sum(0).to_dense().clamp(min=0.01).log() / 2)

    batches = (part for _ in range(epochs) for part in torch.randperm(len(rows), generator=generator).split(BATCH))

    def loss() -> torch.Tensor:
        batch = next(batches)
        kept_inputs = drop(torch.ones(len(batch), features.shape[1]), INPUT_DROPOUT, generator)
        kept_hidden = drop(torch.ones(len(batch), HIDDEN_SIZE), HIDDEN_DROPOUT, generator)
        logits = matcher(features[batch], kept_inputs, kept_hidden)
        return functional.cross_entropy(logits, targets.index_select(0, batch).to_dense())

    steps = epochs * math.ceil(len(rows) / BATCH)
    weights = [weight for layer in layers for weight in layer.parameters()]
    minimise(loss, [(weights, FIRST_RATE if is_new else LATER_RATE)], steps, WEIGHT_DECAY, warmup=steps // 10)
    matcher.requires_grad_(False).to(model.device)


@torch.no_grad()
def _describe_answers(model: UniterPreTrainedModel, collator: Collator) -> None:
    names, matcher = model.config.labels, AnswerMatcher.on(model)

    def work(places: np.ndarray) -> torch.Tensor:
        batch = on_device(model, collator.processor(text=[names[place] for place in places]))
        return SentenceEncoder.on(model).vectors(TextInputs.of(batch))

    sentences = in_order(model, np.array([len(name) // 4 + 2 for name in names]), work).to(model.device)
    matcher.answer_meanings.weight.copy_(functional.normalize(sentences - sentences.mean(0)))
    matcher.answer_looks.weight.copy_(LinearPath.on(model).map_texts(sentences))
