"""The base of every task's collator."""

import copy
import json
import logging
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from ..data.digests import cell_hashes, table_digest
from ..data.examples import Example, Examples
from ..data.sampling import Batch
from ..data.shards import cached, cells_at, collect
from ..data.store import DictionarySource
from ..data.tables import Table, parse_image
from ..model.configuration_uniter import UniterConfig
from ..processing.extractor_base import require_same_extractor
from ..processing.processing_uniter import Segments, UniterProcessor
from ..processing.regions import Regions
from ..runtime.errors import UserError
from ..runtime.files import digest
from ..sentences.layout import plain_names
from .running import Inputs, Network

logger = logging.getLogger(__name__)

Row = Mapping[str, Any]

ROWS_PER_CALL = 25_000
CACHED_FROM_ROWS = 100_000
SCANNED_PHOTOS, SCANNED_VALUES = 10_000, 200_000_000  # checked for NaN before a run; every batch is checked as well
SCANNED_TEXTS, MOST_UNKNOWN = 2000, 0.5

# How DETR's boxes differ from COCO's. A side is the root of a box's share of the photo.
HALF_FOUND_SIDE, MOST_FOUND = 0.045, 0.93
FALSE_BOXES, FALSE_CLASSES = 0.7, 0.2  # for each true box, and the share of them whose class is not in the photo
WRONG_NAMES, JITTER = 0.03, 0.05
AS_GIVEN, WITH_CELLS = 0.5, 0.25  # of the photos
CELLS = [[0, 0, 0.5, 0.5], [0.5, 0, 1, 0.5], [0, 0.5, 0.5, 1], [0.5, 0.5, 1, 1]]


def _tokenise(table: pa.Table, processor: UniterProcessor) -> pa.ChunkedArray:
    """From a column of texts and one of ids. A row's text is tokenised if it has any; otherwise its ids are taken."""
    nested, schema = pa.types.is_list(table[0].type), pa.schema({"tokens": table[1].type})
    tokenizer = processor.tokenizer
    special = [tokenizer.cls_token_id, tokenizer.sep_token_id]

    def bare(ids: list[int]) -> list[int]:
        return ids[1:-1] if [*ids[:1], *ids[-1:]] == special else ids

    def encode(texts: list[Any], given: list[Any]) -> Iterator[object]:
        flat = [text for cell in texts if cell is not None for text in (cell if nested else [cell])]
        encoded = iter(processor.token_ids(flat))
        for cell, ids in zip(texts, given, strict=True):
            if cell is not None:
                yield [next(encoded) for _ in cell] if nested else next(encoded)
            else:
                yield list(map(bare, ids or [])) if nested else bare(ids or [])

    def batches() -> Iterator[pa.RecordBatch]:
        for batch in tqdm(table.to_batches(ROWS_PER_CALL), "Tokenising", unit="batch", delay=5, leave=False):
            yield pa.record_batch([list(encode(*(column.to_pylist() for column in batch.columns)))], schema)

    if len(table) < CACHED_FROM_ROWS:
        return collect(batches(), schema)["tokens"]
    rules = tokenizer_rules(tokenizer) if tokenizer.is_fast else (tokenizer.init_kwargs, tokenizer.get_vocab())
    return cached(digest(table_digest(table), rules, special), batches, schema)["tokens"]


def tokenizer_rules(tokenizer: PreTrainedTokenizerBase) -> dict[str, object]:
    """All that decides its ids. Each call sets the padding and the truncation anew."""
    rules = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else tokenizer.get_vocab()
    return rules | {"padding": None, "truncation": None}


def longest_text(tokens: pa.ChunkedArray) -> np.ndarray:
    """For each row, its text's length, or that of the longest of its texts."""
    if not pa.types.is_list(tokens.type.value_type):
        return pc.list_value_length(tokens).to_numpy()
    longest = np.zeros(len(tokens), np.int32)
    np.maximum.at(longest, pc.list_parent_indices(tokens).to_numpy(), longest_text(pc.list_flatten(tokens)))
    return longest


def first_id_beyond(tokens: pa.ChunkedArray, limit: int) -> tuple[int, int] | None:
    """The row and value of the first id that is `limit` or more."""
    inner = pc.list_flatten(tokens)
    if pa.types.is_list(inner.type):
        found = first_id_beyond(inner, limit)
    elif (pc.max(inner).as_py() or 0) < limit:  # a comparison would widen every id to 64 bits
        found = None
    else:
        place = pc.index(pc.greater_equal(inner, limit), True).as_py()
        found = (place, inner[place].as_py())
    return None if found is None else (pc.list_parent_indices(tokens)[found[0]].as_py(), found[1])


def caption_numbers(tokens: pa.ChunkedArray) -> np.ndarray:
    """A number for each row, equal where the model would see the same caption."""
    hashes = cell_hashes(tokens)
    order = hashes.argsort()  # a hash table, or `np.unique`, would take several times the memory
    hashes.sort()
    numbers = np.zeros(len(order), np.int32)
    numbers[order[1:]] = (hashes[1:] != hashes[:-1]).cumsum(dtype=np.int32)
    return numbers


def as_detected(
    regions: Regions, classes: Sequence[str | None], width: int, seed: int | None = None, keep_all: bool = False
) -> Regions:
    """A photo that is known only by its named boxes, with its looks masked and the detector's `classes`.

    With a `seed`, boxes are missed, doubted and made up as a detector would. `keep_all` leaves the true ones in their
    places, and at times alone, as boxes that a user gives are.
    """
    names = plain_names(["", *(regions.objects or ())])[1:]
    if unknown := next((name for name in names if name not in classes), None):
        known = ", ".join(filter(None, classes))
        raise UserError(f"A box is named '{unknown}', which the model's detector does not know. It has: {known}.")
    boxes, columns = regions.positions[:, :4].numpy(), np.array(list(map(classes.index, names)), int)
    odds = np.full(len(boxes), np.inf)
    if seed is not None:
        boxes, columns, odds = _with_errors(boxes, columns, classes, np.random.default_rng(seed), keep_all)
    if not len(boxes):
        boxes, columns, odds = np.array([[0, 0, 1, 1]]), np.zeros(1, int), np.zeros(1)
    probs = np.zeros((len(boxes), len(classes)), np.float32)
    probs[np.arange(len(boxes)), columns] = 1 / (1 + np.exp(-odds))
    probs[:, 0] = 1 - probs[:, 1:].sum(1)
    return Regions(
        torch.zeros(len(boxes), width), boxes * np.tile(regions.size, 2), regions.size, torch.from_numpy(probs)
    )


def _with_errors(
    boxes: np.ndarray, columns: np.ndarray, classes: Sequence[str | None], rng: np.random.Generator, keep_all: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    def renamed(columns: np.ndarray, share: float) -> np.ndarray:
        others = rng.choice([column for column, name in enumerate(classes) if name], len(columns))
        return np.where(rng.random(len(columns)) < share, others, columns)

    extents = np.tile(boxes[:, 2:] - boxes[:, :2], 2)
    sides = (extents[:, 0] * extents[:, 1]) ** 0.5 + 1e-3
    if keep_all and rng.random() < AS_GIVEN:
        return boxes, renamed(columns, 2 * WRONG_NAMES), np.full(len(boxes), np.inf)
    found = keep_all | (rng.random(len(boxes)) < MOST_FOUND / (1 + (HALF_FOUND_SIDE / sides) ** 1.7))
    odds = rng.normal(4.6 + 0.9 * np.log(sides / 0.25), 2).clip(min=-0.8)
    true = boxes + JITTER * extents * rng.normal(size=boxes.shape), renamed(columns, WRONG_NAMES), odds

    near = np.repeat(np.arange(len(boxes)), rng.poisson(FALSE_BOXES * np.where(sides < 0.2, 1.2, 0.5)))[:20]
    centres = (boxes[near, :2] + boxes[near, 2:]) / 2 + rng.normal(size=(len(near), 2)) * (
        0.4 * extents[near, :2] + 0.06
    )
    halves = extents[near, :2] * rng.uniform(0.2, 0.6, (len(near), 2))
    odds = rng.normal(0.4, 1.1, len(near)).clip(min=-0.8)
    false = np.hstack([centres - halves, centres + halves]), renamed(columns[near], FALSE_CLASSES), odds

    parts = np.array([[0, 0, 1, 1], *CELLS * (rng.random() < WITH_CELLS)])
    rest = parts, np.zeros(len(parts), int), np.zeros(len(parts))
    boxes, columns, odds = (
        np.concatenate([own[found], *others]) for own, *others in zip(true, false, rest, strict=True)
    )
    return boxes.clip(0, 1), columns, odds


@dataclass
class Collator:
    """Turns rows into a model's inputs. Call it on a list of rows, as `Trainer` does.

    The rows are those of `load_examples`, those of a dataset with the task's columns, or what the processor made of
    them. A subclass usually defines `labels`, and its fields get the task's settings of the same names.

    Args:
        processor: Its tokenizer encodes the text, and its extractor reads a dataset's pictures.
        config: The model's; it gives the limits and the label names.
        regions: A `RegionStore`, for a dataset whose rows name their photos.
    """

    processor: UniterProcessor
    config: UniterConfig
    regions: Mapping[str, Regions] | None = field(default=None, kw_only=True, repr=False)
    # On the copy that makes one training batch, so that they reach the photos past a subclass's `inputs`.
    _seeds: np.ndarray | None = field(default=None, init=False, repr=False)

    task: ClassVar[Any]  # the subclass of `Task` that names this class
    # The (text column, ids column) of each segment of the model's text.
    segments: ClassVar[tuple[tuple[str, str], ...]] = (("text", "input_ids"),)
    points_at_regions: ClassVar[bool] = False  # a label is a region's place, so none may be left out

    def __call__(self, rows: Sequence[Row]) -> Inputs:
        if not isinstance(rows[0], Example):
            return self.from_plain_rows(rows)
        examples, indices = rows[0].examples, [row.index for row in rows if isinstance(row, Example)]
        if any(getattr(row, "examples", None) is not examples for row in rows):
            raise UserError("A batch takes rows of one result of `load_examples`. Give that function all the tables.")
        self.check_once(examples)
        return self.drawn_batch(examples, np.array(indices))

    def from_plain_rows(self, rows: Sequence[Row]) -> Inputs:
        if "region_features" in rows[0]:
            return dict(self.processor.pad(rows))
        examples = self._examples_of(rows)
        self.check_features(examples)
        self.check_ids(examples)
        return self.drawn_batch(examples, np.arange(len(examples)))

    def _examples_of(self, rows: Sequence[Row]) -> Examples:
        """A row's photo is a key of `regions`, or a picture or a path for the processor's extractor, or `Regions`."""
        task, found = self.task(), dict[str, Regions]()

        def key_of(photo: object) -> str:
            key = digest(photo.features.float().numpy(force=True)) if isinstance(photo, Regions) else parse_image(photo)
            if isinstance(photo, Regions):
                found[key] = photo
            elif self.regions is not None and isinstance(photo, str | os.PathLike):
                if key not in self.regions:
                    raise UserError(f"The collator's `regions` have no photo '{photo}'. Extract it, or fix the name.")
                found[key] = self.regions[key]
            elif key not in found:
                found[key] = self.processor.get_extractor()(photo)
            return key

        def with_keys(row: Row) -> Row:
            if "images" in row:
                return {**row, "images": list(map(key_of, row["images"]))}
            if "image" not in row:
                raise UserError("These rows have no `image`. Under `Trainer`, set remove_unused_columns=False.")
            return {**row, "image": key_of(row["image"])}

        examples = Examples.read(task.name, [Table(list(map(with_keys, rows)))], task.columns)
        return task.prepare(examples).with_regions(DictionarySource(found))

    def drawn_batch(self, examples: Examples, indices: np.ndarray) -> Inputs:
        """A batch whose objective and seeds come from torch's generator."""
        mix = self.mix(examples)
        objective = list(mix)[int(torch.tensor(list(mix.values())).multinomial(1))] if len(mix) > 1 else next(iter(mix))
        batch = Batch(indices, torch.randint(2**62, (len(indices),)).numpy())
        if examples.targets_missing_at is not None:
            return self.inputs(examples, batch.indices)
        return self.collate(examples, batch, objective)

    def mix(self, examples: Examples, wanted: Mapping[str, float] | None = None) -> dict[str, float]:
        """The objectives to train on, with their ratios. Only pre-training has more than one."""
        return {examples.task: sum(wanted.values()) if wanted else 1.0}

    def objectives_of(self, names: Iterable[str]) -> list[Any]:
        """The `Objective` of each name in a `mix`. Other tasks than pre-training have none."""
        return []

    def share_draws(self, examples: Examples, other: Self) -> None:
        """Make a collator with another tokenizer draw the same wrong pairs."""

    def collate(self, examples: Examples, batch: Batch, objective: str) -> Inputs:
        """A training batch. Whatever is random in it follows from `batch.seeds`."""
        collator = self
        if self.lack_pixels(examples, batch.indices).any():
            collator = copy.copy(self)
            collator._seeds = batch.seeds
        return collator.inputs(examples, batch.indices) | {"labels": self.labels(examples, batch.indices)}

    def inputs(self, examples: Examples, indices: np.ndarray) -> Inputs:
        """A batch to predict on."""
        photos = self.photo_inputs(examples, examples.photos[indices, 0], self._seeds)
        return self.text_inputs(examples, indices) | photos

    def labels(self, examples: Examples, indices: np.ndarray) -> torch.Tensor:
        """The `labels` of the model's `forward`, for these rows."""
        return torch.tensor(examples.values("label", indices))

    def lengths(self, examples: Examples, indices: np.ndarray) -> np.ndarray:
        """The tokens, words and regions together, that each example puts through the encoder to predict."""
        return self.text_lengths(examples)[indices] + examples.catalog["num_regions"][examples.photos[indices]].sum(1)

    def training_lengths(self, examples: Examples, batch: Batch, objective: str) -> np.ndarray:
        return self.lengths(examples, batch.indices)

    @property
    def tokenising(self) -> Hashable:
        """What the tokens depend on. Memos travel to spawned workers, so their keys hold no `id()`."""
        return self.segments, self.processor.tokenizer.name_or_path, len(self.processor.tokenizer)

    def tokens(self, examples: Examples, segment: int = 0) -> pa.ChunkedArray:
        """Ids without special tokens: a list for each row, or a list of lists where the column holds several texts."""
        columns = self.segments[segment]
        return examples.row_memo(
            ("tokens", columns, self.tokenising), lambda: _tokenise(examples.table.select(columns), self.processor)
        )

    def segment_tokens(self, examples: Examples, indices: np.ndarray) -> list[tuple[Any, ...]]:
        """For each of these rows, the `tokens` of its segments."""
        columns = (cells_at(self.tokens(examples, place), indices) for place in range(len(self.segments)))
        return list(zip(*columns, strict=True))

    def word_counts(self, examples: Examples) -> np.ndarray:
        """The tokens of each example's longest text, before truncation and without special tokens."""
        return examples.memo(
            ("word counts", self.tokenising),
            lambda: reduce(np.add, (longest_text(self.tokens(examples, place)) for place in range(len(self.segments)))),
        )

    def text_lengths(self, examples: Examples) -> np.ndarray:
        limit = self.config.max_position_embeddings
        return examples.memo(
            ("text lengths", self.tokenising, limit),
            lambda: (self.word_counts(examples) + len(self.segments) + 1).clip(0, limit),
        )

    def pad_texts(self, texts: Sequence[Segments], separators_lead: bool = True) -> Inputs:
        return self.processor.text_inputs(texts, self.config.max_position_embeddings, separators_lead)

    def text_inputs(self, examples: Examples, indices: np.ndarray, seeds: np.ndarray | None = None) -> Inputs:
        """`seeds` are given in training, for collators that vary the text."""
        inputs = self.pad_texts(self.segment_tokens(examples, indices))
        return inputs | {"text_features": self.text_features(examples, indices)} if self.processor.aligned else inputs

    def text_features(self, examples: Examples, indices: np.ndarray, texts: Sequence[str] = ()) -> torch.Tensor:
        """Of these rows' own texts, or of others for their photos. With no looks to compare it with, one is zeros."""
        if not texts:
            given, tokens = examples.values(self.segments[0][0], indices), cells_at(self.tokens(examples), indices)
            texts = [text or self.processor.tokenizer.decode(ids) for text, ids in zip(given, tokens, strict=True)]
        lacking = self.lack_pixels(examples, indices)
        return self.processor.text_features(["" if lacks else text for text, lacks in zip(texts, lacking, strict=True)])

    def lack_pixels(self, examples: Examples, indices: np.ndarray) -> np.ndarray:
        """For each row, whether its photo is known only by its boxes."""
        catalog, photos = examples.catalog, examples.photos[indices, 0]
        return catalog["annotated"][photos] & ~catalog["has_class_probs"][photos] & self.config.is_grounded

    def photo_inputs(self, examples: Examples, photos: np.ndarray, seeds: np.ndarray | None = None) -> Inputs:
        return self.processor.region_inputs(self.photos(examples, photos, seeds=seeds))

    def photos(
        self, examples: Examples, photos: np.ndarray, class_probs: bool = False, seeds: np.ndarray | None = None
    ) -> list[Regions]:
        """`seeds` are given in training. Boxes without a photo then get the errors that a detector would make."""
        read = examples.read_photos(photos, class_probs or self.processor.aligned)
        for photo, regions in dict(zip(photos.tolist(), read, strict=True)).items():
            regions.check_finite(f"'{examples.keys[photo]}' in {examples.regions.name}")
        drawn = [None] * len(read) if seeds is None else seeds.tolist()
        return [
            one if one.features.shape[1] else self._from_boxes(one, seed) for one, seed in zip(read, drawn, strict=True)
        ]

    def _from_boxes(self, regions: Regions, seed: int | None) -> Regions:
        if not self.config.is_grounded:
            raise UserError(
                "Only the starter and its descendants learn from boxes without photos. Give --model starter."
            )
        return as_detected(regions, self._classes, self.config.region_feature_size, seed, self.points_at_regions)

    @cached_property
    def _classes(self) -> list[str | None]:
        return plain_names(self.config.entries["aligned"]["classes"])

    def check_once(self, examples: Examples) -> None:
        limits = (self.config.vocab_size, self.config.max_position_embeddings, self.config.region_feature_size)
        key = ("checked", type(self).__qualname__, self.tokenising, limits, repr(self.processor.extractor))
        examples.memo(key, lambda: self.check(examples))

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
        if not source.without_photos:
            require_same_extractor(self.processor.extractor, source.extractor, "The model", source.name)
        if source.feature_size != width and not source.without_photos:
            raise UserError(
                f"{source.name} has features of width {source.feature_size}, but the model takes width {width}. "
                f"Extract the photos with the extractor that the model was trained with."
            )
        values = examples.catalog["num_regions"][: 256 if source.without_photos else SCANNED_PHOTOS].cumsum() * width
        scanned = int(np.searchsorted(values, SCANNED_VALUES, side="right"))
        for start in range(0, scanned, 256):
            self.photos(examples, np.arange(start, min(start + 256, scanned)))

    def check_training(self, examples: Examples, mix: Mapping[str, float]) -> None:
        """The same for what only training needs."""
        sample = np.random.default_rng(0).choice(len(examples), min(len(examples), SCANNED_TEXTS), replace=False)
        tokens = pa.array(cells_at(self.tokens(examples), sample), pa.list_(pa.int32()))
        tokenizer = self.processor.tokenizer
        unknown = pc.list_flatten(tokens).to_numpy() == tokenizer.unk_token_id
        if unknown.sum() > MOST_UNKNOWN * len(unknown):
            row = sample[pc.list_parent_indices(tokens).to_numpy()[unknown]].min()
            raise UserError(
                f"{examples.where(row)} and on: the model's vocabulary cannot spell this text, so {unknown.mean():.0%} "
                f"of its tokens are {tokenizer.unk_token}. Start from a model that knows the language, such as "
                f"--model google-bert/bert-base-multilingual-cased."
            )

    def begin_training(self, model: Network, examples: Examples) -> None:
        """Derive from the starting model what training batches need."""

    def check_ids(self, examples: Examples) -> None:
        for segment in range(len(self.segments)):
            if found := first_id_beyond(self.tokens(examples, segment), self.config.vocab_size):
                is_text = examples.values(self.segments[segment][0], [found[0]])[0] is not None
                remedy = "Resize its embeddings to its tokenizer" if is_text else "Give the text itself, or its own ids"
                raise UserError(
                    f"{examples.where(found[0])}: token id {found[1]} is past the model's vocabulary of "
                    f"{self.config.vocab_size}. {remedy}."
                )
        # Ids of a cased vocabulary fit inside an uncased one, where they silently mean other words.
        named = [name for name in examples.table["tokenizer"].unique().to_pylist() if name]
        lowercases = getattr(self.processor.tokenizer, "do_lower_case", False)
        if lowercases and (cased := next((name for name in named if name.endswith("-cased")), None)):
            raise UserError(
                f"{examples.where(0)}: the token ids come from {cased}, but the model's vocabulary is uncased. "
                f"Start from a converted checkpoint, or from --model google-bert/bert-base-cased."
            )
