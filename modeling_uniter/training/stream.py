"""The batches of a whole run as one stream. It follows from the seed alone, so a run resumes exactly on any rank."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ..data.examples import Examples
from ..data.sampler import Batch, cut_by_tokens, fixed_batches, regroup, token_batches
from ..data.seeding import mix
from ..tasks.collator import Collator
from .arguments import UniterTrainingArguments


@dataclass
class Corpus:
    """One of several training sets. An update takes one corpus and one objective, in proportion to the ratios.

    Args:
        mix: Pre-training objectives with their ratios; the collator's by default.
        ratio: Multiplies all of this corpus's ratios.
    """

    examples: Examples
    mix: Mapping[str, float] | None = None
    ratio: float = 1.0


class Source(NamedTuple):
    examples: Examples
    objective: str
    ratio: float


class BatchKey(NamedTuple):
    source: int
    batch: Batch
    filler: bool  # the update has fewer examples than parts; this part only keeps the processes in step


class TrainingStream:
    """Both the batch sampler and the dataset of the training loader: it yields keys and turns keys into batches."""

    def __init__(self, corpora: Sequence[Corpus], collator: Collator, args: UniterTrainingArguments) -> None:
        self.collator, self.args = collator, args
        self.seed = args.seed if args.data_seed is None else args.data_seed
        self.sources = [
            Source(corpus.examples, objective, ratio * corpus.ratio)
            for corpus in corpora
            for objective, ratio in collator.mix(corpus.examples, corpus.mix).items()
        ]
        if min(source.ratio for source in self.sources) < 0 or not any(source.ratio for source in self.sources):
            raise ValueError("A corpus's ratio cannot be negative, and at least one must be above 0.")
        self.num_examples = sum(len(corpus.examples) for corpus in corpora)
        self.updates_per_epoch = max(math.ceil(sum(self._updates_in(corpus.examples) for corpus in corpora)), 1)

    @property
    def _part_tokens(self) -> int:
        assert self.args.batch_tokens is not None
        return self.args.batch_tokens // self.args.micro_batches

    def _updates_in(self, examples: Examples) -> float:
        if self.args.batch_tokens is None:
            return len(examples) / self.args.examples_per_update
        indices = np.arange(len(examples))
        lengths = self.collator.training_lengths(examples, Batch(indices, mix(0, indices)), examples.task)
        return len(cut_by_tokens(lengths, self._part_tokens)) / self.args.micro_batches

    def _updates(self, place: int) -> Iterator[list[Batch]]:
        examples, objective, _ = self.sources[place]
        seed = int(mix(self.seed, place)[0])
        if self.args.batch_tokens is None:
            batches, count = fixed_batches(len(examples), self.args.examples_per_update, seed), 1
        else:
            lengths = partial(self.collator.training_lengths, examples, objective=objective)
            batches, count = token_batches(len(examples), lengths, self._part_tokens, seed), self.args.micro_batches
        while True:
            yield list(islice(batches, count))

    def __len__(self) -> int:
        return self.args.max_steps * self.args.gradient_accumulation_steps

    def __iter__(self) -> Iterator[list[BatchKey]]:
        ratios = np.array([source.ratio for source in self.sources])
        updates = [self._updates(place) for place in range(len(self.sources))]
        shares = ratios / ratios.sum()
        for place in np.random.default_rng(self.seed).choice(len(ratios), int(self.args.max_steps), p=shares):
            parts = regroup(next(updates[place]), self.args.parts_per_update)
            for part in parts[self.args.process_index :: self.args.world_size]:
                filler = not len(part.indices)
                yield [BatchKey(int(place), parts[0] if filler else part, filler)]

    def __getitem__(self, key: BatchKey) -> dict[str, Any]:
        examples, objective, _ = self.sources[key.source]
        return self.collator.collate(examples, key.batch, objective) | {"batch_key": key}
