"""The base of every task's collator."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch

from ..data.arrow_files import cells_at
from ..data.examples import Example, Examples
from ..data.sampler import Batch
from ..data.tokens import column_tokens, first_id_beyond, longest_text
from ..model.configuration_uniter import UniterConfig
from ..processing.extractor_base import require_same_extractor
from ..processing.processing_uniter import UniterProcessor
from ..processing.regions import Regions, pad_regions
from ..processing.text_layout import TextRow, join_segments, pad_text
from ..runtime.errors import UserError

logger = logging.getLogger(__name__)

Inputs = dict[str, Any]
SCANNED_PHOTOS, SCANNED_VALUES = 10_000, 200_000_000  # checked for NaN before a run; every batch is checked as well


@dataclass
class Collator:
    """Turns rows of `load_examples` into a model's inputs. Call it on a list of rows, as `Trainer` does.

    Args:
        processor: Its tokenizer encodes the text.
        config: The model's; it gives the limits and the label names.
    """

    processor: UniterProcessor
    config: UniterConfig

    # The (text column, ids column) of each segment of the model's text.
    segments: ClassVar[tuple[tuple[str, str], ...]] = (("text", "input_ids"),)

    def __call__(self, rows: Sequence[Example]) -> Inputs:
        if not all(isinstance(row, Example) and row.examples is rows[0].examples for row in rows):
            raise UserError("A collator takes rows of one result of `load_examples`. Pass your dataset through that.")
        examples = rows[0].examples
        self.check_once(examples)
        mix = self.mix(examples)
        objective = list(mix)[int(torch.tensor(list(mix.values())).multinomial(1))] if len(mix) > 1 else next(iter(mix))
        batch = Batch(np.array([row.index for row in rows]), torch.randint(2**62, (len(rows),)).numpy())
        if examples.targets_missing_at is not None:
            return self.inputs(examples, batch.indices)
        return self.collate(examples, batch, objective)

    def mix(self, examples: Examples, wanted: Mapping[str, float] | None = None) -> dict[str, float]:
        """The objectives to train on, with their ratios. Only pre-training has more than one."""
        return {examples.task: sum(wanted.values()) if wanted else 1.0}

    def collate(self, examples: Examples, batch: Batch, objective: str) -> Inputs:
        """A training batch. Whatever is random in it follows from `batch.seeds`."""
        return self.inputs(examples, batch.indices) | {"labels": self.labels(examples, batch.indices)}

    def inputs(self, examples: Examples, indices: np.ndarray) -> Inputs:
        """A batch to predict on."""
        return self.text_inputs(examples, indices) | pad_regions(self.photos(examples, examples.photos[indices, 0]))

    def labels(self, examples: Examples, indices: np.ndarray) -> torch.Tensor:
        raise NotImplementedError

    def lengths(self, examples: Examples, indices: np.ndarray) -> np.ndarray:
        """The tokens, words and regions together, that each example puts through the encoder to predict."""
        return self.text_lengths(examples)[indices] + examples.catalog["num_regions"][examples.photos[indices]].sum(1)

    def training_lengths(self, examples: Examples, batch: Batch, objective: str) -> np.ndarray:
        return self.lengths(examples, batch.indices)

    def tokens(self, examples: Examples, segment: int = 0) -> pa.ChunkedArray:
        return column_tokens(examples, self.processor.tokenizer, *self.segments[segment])

    def word_counts(self, examples: Examples) -> np.ndarray:
        """The tokens of each example's longest text, before truncation and without special tokens."""
        return examples.memo(
            ("word counts", self.segments, self.processor.tokenizer.name_or_path, len(self.processor.tokenizer)),
            lambda: reduce(np.add, (longest_text(self.tokens(examples, place)) for place in range(len(self.segments)))),
        )

    def text_lengths(self, examples: Examples) -> np.ndarray:
        limit = self.config.max_position_embeddings
        counts = self.word_counts(examples)
        return examples.memo(
            ("text lengths", id(counts), limit), lambda: (counts + len(self.segments) + 1).clip(0, limit)
        )

    def text_row(self, *segments: Sequence[int], separators_lead: bool = True) -> TextRow:
        return join_segments(segments, self.processor.tokenizer, self.config.max_position_embeddings, separators_lead)

    def text_inputs(self, examples: Examples, indices: np.ndarray, seeds: np.ndarray | None = None) -> Inputs:
        """`seeds` are given in training, for collators that vary the text."""
        rows = [self.text_row(ids) for ids in cells_at(self.tokens(examples), indices)]
        return pad_text(rows, self.processor.tokenizer.pad_token_id)

    def photos(self, examples: Examples, photos: np.ndarray, class_probs: bool = False) -> list[Regions]:
        read = examples.read_photos(photos, class_probs)
        for photo, regions in dict(zip(photos.tolist(), read, strict=True)).items():
            regions.check_finite(f"'{examples.keys[photo]}' in {examples.regions.name}")
        return read

    def check_once(self, examples: Examples) -> None:
        # The memo holds on to the collator, so that no other can take its id.
        examples.memo(("checked", id(self)), lambda: (self, self.check(examples)))  # type: ignore[func-returns-value]

    def check(self, examples: Examples) -> None:
        """Refuse, before any work is done, whatever would fail in the middle of it."""
        self.check_features(examples)
        self.check_ids(examples)
        limit = self.config.max_position_embeddings
        if cut := int((self.word_counts(examples) + len(self.segments) + 1 > limit).sum()):
            logger.warning(
                "%d of %d texts are over the model's %d tokens and are truncated.", cut, len(examples), limit
            )

    def check_features(self, examples: Examples) -> None:
        source, width = examples.regions, self.config.region_feature_size
        require_same_extractor(self.processor.extractor, source.extractor, "The model", source.name)
        if source.feature_size != width:
            raise UserError(
                f"{source.name} has features of width {source.feature_size}, but the model takes width {width}. "
                f"Extract the photos with the extractor that the model was trained with."
            )
        values = examples.catalog["num_regions"][:SCANNED_PHOTOS].cumsum() * width
        scanned = int(np.searchsorted(values, SCANNED_VALUES, side="right"))
        for start in range(0, scanned, 256):
            self.photos(examples, np.arange(start, min(start + 256, scanned)))

    def check_targets(self, examples: Examples) -> None:
        """The same for the targets, which prediction ignores."""

    def check_training(self, examples: Examples, mix: Mapping[str, float]) -> None:
        """The same for what only training needs."""

    def begin_training(self, model: Any, examples: Examples) -> None:
        """Derive from the starting model what training batches need."""

    def check_ids(self, examples: Examples) -> None:
        for segment in range(len(self.segments)):
            if found := first_id_beyond(self.tokens(examples, segment), self.config.vocab_size):
                raise UserError(
                    f"{examples.where(found[0])}: token id {found[1]} is past the model's vocabulary of "
                    f"{self.config.vocab_size}. Give the text itself, or ids from this model's tokenizer."
                )
        # Ids of a cased vocabulary fit inside an uncased one, where they silently mean other words.
        named = [name for name in examples.table["tokenizer"].unique().to_pylist() if name]
        lowercases = getattr(self.processor.tokenizer, "do_lower_case", False)
        if lowercases and (cased := next((name for name in named if name.endswith("-cased")), None)):
            raise UserError(
                f"{examples.where(0)}: the token ids come from {cased}, but the model's vocabulary is uncased. "
                f"Start from a converted checkpoint, or from --model google-bert/bert-base-cased."
            )
