"""The batches of a whole run as one stream. It follows from the seed alone, so a run resumes exactly on any rank."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, repeat
from typing import Any, NamedTuple

import numpy as np

from ..data.examples import Examples
from ..data.sampler import Batch, Cursor, count_batches, fixed_batches, regroup, token_batches
from ..data.seeding import mix
from ..runtime.errors import UserError
from ..tasks.collator import Collator
from .arguments import UniterTrainingArguments

ROWS_AT_ONCE = 1 << 20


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
    cursor: Cursor  # of the source, after this update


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
            raise UserError("A corpus's ratio cannot be negative, and at least one must be above 0.")
        self.start: tuple[int, Mapping[int, Cursor]] = (0, {})  # updates to pass over, and each source's cursor then
        self.num_examples = sum(len(corpus.examples) for corpus in corpora)
        self.updates_per_epoch = max(math.ceil(sum(self._updates_in(corpus.examples) for corpus in corpora)), 1)

    @property
    def _part_tokens(self) -> int:
        assert self.args.batch_tokens is not None
        return self.args.batch_tokens // self.args.micro_batches

    def _updates_in(self, examples: Examples) -> float:
        if self.args.batch_tokens is None:
            return len(examples) / self.args.examples_per_update
        counts = np.zeros(self._part_tokens + 2, np.int64)  # whatever is over the budget is a batch of its own
        for start in range(0, len(examples), ROWS_AT_ONCE):
            indices = np.arange(start, min(start + ROWS_AT_ONCE, len(examples)))
            lengths = self.collator.training_lengths(examples, Batch(indices, mix(0, indices)), examples.task)
            counts += np.bincount(lengths.clip(max=len(counts) - 1), minlength=len(counts))
        return count_batches(counts, self._part_tokens) / self.args.micro_batches

    def _updates(self, place: int) -> Iterator[tuple[list[Batch], Cursor]]:
        examples, objective, _ = self.sources[place]
        seed, after = int(mix(self.seed, place)[0]), self.start[1].get(place)
        if self.args.batch_tokens is None:
            batches, count = fixed_batches(len(examples), self.args.examples_per_update, seed, after), 1
        else:
            lengths = partial(self.collator.training_lengths, examples, objective=objective)
            batches = token_batches(len(examples), lengths, self._part_tokens, seed, after)
            count = self.args.micro_batches
        while True:
            parts, cursors = zip(*islice(batches, count), strict=True)
            yield list(parts), cursors[-1]

    def __len__(self) -> int:
        return self.args.max_steps * self.args.gradient_accumulation_steps

    def __iter__(self) -> Iterator[list[BatchKey]]:
        ratios = np.array([source.ratio for source in self.sources])
        updates = [self._updates(place) for place in range(len(self.sources))]
        shares = ratios / ratios.sum()
        places = np.random.default_rng(self.seed).choice(len(ratios), int(self.args.max_steps), p=shares)
        yield from repeat([], self.start[0] * self.args.gradient_accumulation_steps)  # Trainer skips these unread
        for place in places[self.start[0] :]:
            batches, cursor = next(updates[place])
            parts = regroup(batches, self.args.parts_per_update)
            for part in parts[self.args.process_index :: self.args.world_size]:
                filler = not len(part.indices)
                yield [BatchKey(int(place), parts[0] if filler else part, filler, cursor)]

    def __getitem__(self, key: BatchKey) -> dict[str, Any]:
        examples, objective, _ = self.sources[key.source]
        return self.collator.collate(examples, key.batch, objective) | {"batch_key": key}
