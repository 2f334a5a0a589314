"""Reading and collating batches from a store, beside the step that they feed."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import BertTokenizer

from modeling_uniter import Regions, UniterConfig, UniterForPreTraining, UniterProcessor
from modeling_uniter.data.sampling import token_batches

from .encoder_rows import Learner, Setup
from .measuring import Row, ratios, seconds
from .workload import MINILM, MIX, draw_sizes

PHOTOS = 1024


def loading_rows(setup: Setup) -> Iterator[Row]:
    """At MiniLM's size, with the original's wide features: the shortest step on the largest rows."""
    from modeling_uniter import get_collator, load_examples, save_regions

    sizes = {name: min(size, getattr(setup.config, name)) for name, size in MINILM.items()}
    config = UniterConfig(**(setup.config.to_dict() | sizes))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(config.vocab_size - 5))]
    processor = UniterProcessor(BertTokenizer({word: index for index, word in enumerate(words)}))
    collator, learner = (
        get_collator("pretrain", processor, config),
        Learner(UniterForPreTraining(config).to(setup.device), setup),
    )
    rng, lengths = np.random.default_rng(0), draw_sizes(PHOTOS).tolist()
    rows = [
        {"image": str(n), "input_ids": rng.integers(5, config.vocab_size, count - 2).tolist()}
        for n, (count, _) in enumerate(lengths)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        photos = ((str(n), _random_regions(count, config)) for n, (_, count) in enumerate(lengths))
        examples = load_examples("pretrain", rows, save_regions(photos, Path(scratch, "store")))
        loading, stepping = np.zeros((2, setup.rounds + 1))
        for objective, ratio in MIX.items():
            measure = partial(collator.training_lengths, examples, objective=objective)
            batches = token_batches(len(examples), measure, setup.tokens, seed=0)
            for turn in range(setup.rounds + 1):
                inputs: dict[str, Any] = {}

                def load() -> None:
                    batch = collator.collate(examples, next(batches)[0], objective)  # noqa: B023
                    inputs.update({k: v.to(setup.device) if torch.is_tensor(v) else v for k, v in batch.items()})  # noqa: B023

                loading[turn] += ratio * seconds(load, setup.device)
                stepping[turn] += ratio * seconds(partial(learner.step, inputs), setup.device)
    shares = ratios(loading[1:], stepping[1:])  # the first round warms up
    yield Row("Reading and collating, of a step at MiniLM's size", shares, "%", setup.target("under 5%"))


def _random_regions(count: int, config: UniterConfig) -> Regions:
    starts = torch.rand(count, 2) * 300
    probs = torch.randn(count, config.num_region_classes).softmax(1)
    features = torch.randn(count, config.region_feature_size).relu()
    return Regions(features, torch.cat([starts, starts + 100], 1), (640, 480), probs)
