"""The batches of a whole run as one stream. It follows from the seed alone, so a run resumes exactly on any rank."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice, repeat
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from transformers import TrainingArguments

from ..data.examples import Examples
from ..data.sampling import Batch, Cursor, count_batches, fixed_batches, mix, regroup, token_batches
from ..runtime.errors import UserError
from ..runtime.processes import ignore_stops
from ..tasks.collator import Collator
from .arguments import examples_per_update, own_options, parts_per_update

ROWS_AT_ONCE = 1 << 20
Drawn = tuple[Examples, Batch, str]  # with its objective


@dataclass
class Corpus:
    """One of several training sets. An update takes one corpus and one objective, in proportion to the ratios.

    Args:
        examples: The result of `load_examples`.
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


@dataclass  # Trainer would take a tuple apart, to move it to the device
class BatchKey:
    source: int
    batch: Batch
    filler: bool  # the update has fewer examples than parts; this part only keeps the processes in step
    cursors: dict[int, Cursor]  # of every source that has been drawn, after this update


class TrainingStream(Dataset):
    """Both the batch sampler and the dataset of the training loader: it yields keys and turns keys into batches."""

    def __init__(self, corpora: Sequence[Corpus], collator: Collator, args: TrainingArguments) -> None:
        self.corpora, self.collator, self.args, self.own = corpora, collator, args, own_options(args)
        self.sources = [
            Source(corpus.examples, objective, ratio * corpus.ratio)
            for corpus in corpora
            for objective, ratio in collator.mix(corpus.examples, corpus.mix).items()
        ]
        if min(source.ratio for source in self.sources) < 0 or not any(source.ratio for source in self.sources):
            raise UserError("A corpus's ratio cannot be negative, and at least one must be above 0.")
        self.start: tuple[int, dict[int, Cursor]] = (0, {})  # updates to pass over, and each source's cursor then

    @cached_property
    def updates_per_epoch(self) -> int:
        return max(math.ceil(sum(self._updates_in(corpus.examples) for corpus in self.corpora)), 1)

    @property
    def num_updates(self) -> int:
        steps = int(self.args.max_steps)
        return steps if steps > 0 else math.ceil(self.args.num_train_epochs * self.updates_per_epoch)

    @property
    def examples_per_update(self) -> int:
        if self.own.batch_tokens is None:
            return examples_per_update(self.args)
        return round(sum(len(corpus.examples) for corpus in self.corpora) / self.updates_per_epoch)

    @property
    def _seed(self) -> int:
        return self.args.seed if self.args.data_seed is None else self.args.data_seed

    def loader(self) -> DataLoader:
        """Not for accelerate to prepare: the stream shards itself. Its own generator leaves dropout's numbers alone."""
        workers = self.args.dataloader_num_workers
        return DataLoader(
            self,
            batch_sampler=self,  # type: ignore[arg-type]
            collate_fn=itemgetter(0),
            num_workers=workers,
            multiprocessing_context=self.args.dataloader_multiprocessing_context if workers else None,
            prefetch_factor=self.args.dataloader_prefetch_factor,
            pin_memory=self.args.dataloader_pin_memory and torch.cuda.is_available(),
            generator=torch.Generator(),
            worker_init_fn=ignore_stops,
        )

    def _updates_in(self, examples: Examples) -> float:
        if self.own.batch_tokens is None:
            return len(examples) / self.examples_per_update
        budget = self.own.batch_tokens // self.own.micro_batches
        counts = np.zeros(budget + 2, np.int64)  # whatever is over the budget is a batch of its own
        for start in range(0, len(examples), ROWS_AT_ONCE):
            indices = np.arange(start, min(start + ROWS_AT_ONCE, len(examples)))
            lengths = self.collator.training_lengths(examples, Batch(indices, mix(0, indices)), examples.task)
            counts += np.bincount(lengths.clip(max=len(counts) - 1), minlength=len(counts))
        return count_batches(counts, budget) / self.own.micro_batches

    def _updates(self, place: int) -> Iterator[tuple[list[Batch], Cursor]]:
        examples, objective, _ = self.sources[place]
        seed, after = int(mix(self._seed, place)[0]), self.start[1].get(place)
        if self.own.batch_tokens is None:
            batches, count = fixed_batches(len(examples), self.examples_per_update, seed, after), 1
        else:
            lengths = partial(self.collator.training_lengths, examples, objective=objective)
            count = self.own.micro_batches
            batches = token_batches(len(examples), lengths, self.own.batch_tokens // count, seed, after)
        while True:
            parts, cursors = zip(*islice(batches, count), strict=True)
            yield list(parts), cursors[-1]

    def __len__(self) -> int:
        return self.num_updates * self.args.gradient_accumulation_steps

    def __iter__(self) -> Iterator[list[BatchKey]]:
        updates = [self._updates(place) for place in range(len(self.sources))]
        done, cursors = self.start
        yield from repeat([], done * self.args.gradient_accumulation_steps)  # Trainer skips these unread
        ratios = np.array([source.ratio for source in self.sources])
        places = np.random.default_rng(self._seed).choice(len(ratios), self.num_updates, p=ratios / ratios.sum())
        for place in places[done:].tolist():
            batches, cursor = next(updates[place])
            cursors, parts = cursors | {place: cursor}, regroup(batches, parts_per_update(self.args))
            for part in parts[self.args.process_index :: self.args.world_size]:
                filler = not len(part.indices)
                yield [BatchKey(place, parts[0] if filler else part, filler, cursors)]

    def drawn(self, key: BatchKey) -> Drawn:
        examples, objective, _ = self.sources[key.source]
        return examples, key.batch, objective

    def __getitem__(self, key: BatchKey) -> dict[str, object]:
        return self.collator.collate(*self.drawn(key)) | {"batch_key": key}
