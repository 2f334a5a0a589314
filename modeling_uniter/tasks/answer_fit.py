"""Fitting VQA's answer matcher."""

import math
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from ..data.examples import Examples
from ..model.answer_matcher import HIDDEN_SIZE, LEADING_WORDS
from ..model.shortlist import mean_state
from .collator import Collator
from .fitting import block_scale, drop, minimise
from .running import on_device
from .task import label_names
from .vectors import in_order

MOST_QUESTIONS = 65_536  # beyond them, a sample
BATCH, WEIGHT_DECAY = 128, 0.05
FIRST_RATE, LATER_RATE = 1e-3, 1e-4  # the first would undo what a trained matcher knows
INPUT_DROPOUT, HIDDEN_DROPOUT = 0.4, 0.3
BLOCK_LENGTHS = (20.0, 16.0, 10.0, 6.0)  # of the parts of `question_features`: the photo is easily memorised


@torch.no_grad()
def fit_answer_matcher(model: Any, collator: Collator, examples: Examples, epochs: int) -> None:
    rows = np.random.default_rng(0).permutation(len(examples))[:MOST_QUESTIONS]
    features = in_order(
        model,
        collator.text_lengths(examples)[rows],
        lambda places: model.matcher_features(on_device(model, collator.inputs(examples, rows[places]))),
    )
    targets = torch.cat(
        [collator.labels(examples, part).to_sparse() for part in np.array_split(rows, len(rows) // 512 + 1)]
    )
    matcher, generator = model.matcher, torch.Generator().manual_seed(0)
    _describe_answers(model, collator)
    matcher.cpu()

    layers: Any = torch.nn.ModuleList([matcher.hidden, matcher.meaning, matcher.gates, matcher.answers])
    if is_new := "matcher.answers.weight" in model.new_weights:
        size, centre = model.config.hidden_size, features.mean(0)
        blocks = (features - centre).split([size, LEADING_WORDS * size, size, size], dim=1)
        matcher.standardiser.weight.copy_(torch.cat(list(map(block_scale, blocks, BLOCK_LENGTHS))))
        matcher.standardiser.bias.copy_(-centre * matcher.standardiser.weight)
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
    matcher.requires_grad_(False)
    rate = FIRST_RATE if is_new else LATER_RATE
    minimise(loss, layers.requires_grad_().parameters(), steps, steps // 10, lr=rate, weight_decay=WEIGHT_DECAY)
    matcher.requires_grad_(False).to(model.device)


def _describe_answers(model: Any, collator: Collator) -> None:
    names = label_names(model.config)

    def work(places: np.ndarray) -> torch.Tensor:
        return mean_state(
            model.sentences, on_device(model, collator.processor(text=[names[place] for place in places]))
        )

    sentences = in_order(model, np.array([len(name) // 4 + 2 for name in names]), work).to(model.device)
    model.matcher.answer_meanings.weight.copy_(functional.normalize(sentences - sentences.mean(0)))
    model.matcher.answer_looks.weight.copy_(model.linear_path.map_texts(sentences))
