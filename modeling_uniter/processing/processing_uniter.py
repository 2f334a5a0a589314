"""Text and photos to model inputs."""

import copy
import hashlib
import math
import os
import shutil
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, product
from pathlib import Path
from typing import Any, Self, TypeGuard, Unpack, cast

import numpy as np
import torch
from transformers import BatchFeature, PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin
from transformers.dynamic_module_utils import get_relative_import_files
from transformers.processing_utils import ProcessingKwargs, TextKwargs
from transformers.utils import PROCESSOR_NAME, logging

from .errors import UserError
from .extractor_base import (
    BUILT_IN,
    REVISION,
    Device,
    Extractor,
    Settings,
    extractor_class,
    load_extractor,
    require_same_extractor,
    same_extractor,
)
from .model_names import CONFIG, TOKENIZER, after_move, is_by_content, model_folder
from .regions import Regions, pad_regions

logger = logging.get_logger(__name__)

Row = dict[str, torch.Tensor]
Segments = Sequence[Sequence[int]]  # a text's token ids; or those of a question, an answer and a rationale

OF_EACH_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "special_tokens_mask", "offset_mapping")
OF_EACH_REGION = ("region_features", "region_positions", "region_mask", "region_classes")
# A dataset's columns that the processor reads, and the arguments that they go to.
COLUMNS = {"image": "images", "question": "text"} | {name: name for name in ("images", "text", "boxes", "choices")}
LABEL_NAMES = ("labels", "label", "label_ids")
NO_LABEL = -100
SEGMENT_TYPES = (0, 2, 3)  # type 1 belongs to regions
MOST_CHARACTERS = 20_000
CASED_WORDS = 28_996  # a model of the original code may have only the first of these, and refuses the others as it runs
BERT_POSITIONS = 512
# What the first starter, and what the stock Trainer made of it, learnt with and did not state.
FIRST_SETTINGS = {"aligned": {"detector_size": 320, "threshold": 0.5, "min_boxes": 0, "max_boxes": 20}}
HUB_OPTIONS = ("subfolder", "revision", "token", "cache_dir", "local_files_only")
UNSUPPORTED_OPTIONS = {"text_pair", "text_target", "text_pair_target", "stride", "return_overflowing_tokens"}
PASSED_ON = ("add_special_tokens", "is_split_into_words", "return_offsets_mapping", "return_special_tokens_mask")


def is_row(value: object) -> TypeGuard[Mapping[str, object]]:
    """`datasets` holds an undecoded picture as a dictionary too."""
    return isinstance(value, Mapping) and set(value) != {"bytes", "path"}


def is_encoded(value: object) -> bool:
    """Text, bytes, a dictionary or an open file: one value, though Python can loop over it."""
    return isinstance(value, str | bytes | bytearray | memoryview | Mapping) or hasattr(value, "read")


def is_several(values: object) -> TypeGuard[Iterable[object]]:
    """True of a list, a dataset's column or a stack of arrays; false of one picture."""
    return isinstance(values, Iterable) and not is_encoded(values) and getattr(values, "ndim", 1) in (1, 4)


def depth(nested: object) -> int:
    """How deeply lists, a dataset's columns or an array's axes nest."""
    if hasattr(nested, "ndim"):
        return nested.ndim
    return 1 + depth(next(iter(nested), None)) if hasattr(nested, "__getitem__") and is_several(nested) else 0


def listed(values: object) -> list[object]:
    """The items of any collection or array, or a single value alone."""
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def pad_rows(
    rows: Sequence[Mapping[str, object]], pad_id: int, least_tokens: int = 0, multiple: int | None = None
) -> Row:
    """The columns that the rows were made from, and those that hold no numbers, are left out."""
    if not rows or not all(isinstance(row, Mapping) and row.keys() & {"input_ids", "region_features"} for row in rows):
        raise UserError("Padding takes rows that the processor made: `dataset.map(processor)` gives them.")
    read = [_without_batch_axis(_numbers_of(row)) for row in rows]
    columns = {name: [row[name] for row in read] for name in read[0] if all(name in row for row in read)}
    texts = columns.get("input_ids", [])
    width = max([least_tokens, *(ids.shape[-1] for ids in texts)])
    width = math.ceil(width / multiple) * multiple if multiple else width
    batch = {}
    for name, values in columns.items():
        is_label = name == "labels" and not any(value.is_floating_point() for value in values)
        follows_text = name in OF_EACH_TOKEN or (is_label and _labels_each_token(read))
        fill = NO_LABEL if is_label else {"input_ids": pad_id, "special_tokens_mask": 1}.get(name, 0)
        batch[name] = stack_padded(values, fill, {texts[0].ndim - 1: width} if follows_text else {})
    return batch


def stack_padded(values: Sequence[torch.Tensor], fill: int = 0, sizes: Mapping[int, int] | None = None) -> torch.Tensor:
    """Each axis is as long as the longest value has it, or as `sizes` says."""
    longest = map(max, zip(*(value.shape for value in values), strict=True))
    shape = [(sizes or {}).get(axis, size) for axis, size in enumerate(longest)]
    kind = torch.float32 if any(value.is_floating_point() for value in values) else values[0].dtype
    stacked = values[0].new_full((len(values), *shape), fill, dtype=kind)
    for place, value in enumerate(values):
        stacked[place][tuple(slice(size) for size in value.shape)] = value
    return stacked


def _numbers_of(row: Mapping[str, object]) -> Row:
    """Of a dataset's own `label` and the `labels` made from it, the latter counts."""
    numbers = {name: _as_tensor(cell) for name, cell in row.items() if name not in (*COLUMNS, *LABEL_NAMES)}
    if given := next((name for name in LABEL_NAMES if row.get(name) is not None), None):
        if (labels := _as_tensor(row[given])) is None:
            raise UserError(f"`{given}` must hold numbers, not {row[given]!r:.60}. `class_encode_column` makes them.")
        numbers["labels"] = labels if labels.is_floating_point() else labels.long()
    return {name: tensor for name, tensor in numbers.items() if tensor is not None}


def _as_tensor(cell: object) -> torch.Tensor | None:
    if isinstance(cell, torch.Tensor):
        return cell
    if not isinstance(cell, int | float | list | np.ndarray | np.generic):
        return None
    try:
        return torch.tensor(np.asarray(cell))
    except (TypeError, ValueError):
        return None


def _without_batch_axis(row: Row) -> Row:
    """The processor gives a batch, also for one example. The regions show it best: a text may have one choice."""
    lead = row["region_features"][..., 0] if "region_features" in row else row["input_ids"]
    if lead.ndim == 1 or len(lead) > 1:
        return row
    batched = [
        name
        for name in row
        if name in OF_EACH_REGION or (name in (*OF_EACH_TOKEN, "text_features") and row[name].ndim > 1)
    ]
    batched += ["labels"] * ("labels" in row and row["labels"].ndim > 1)
    return row | {name: row[name].squeeze(0) for name in batched}


def _labels_each_token(rows: Sequence[Row]) -> bool:
    """As many noughts and ones in every row mark classes, even if the texts happen to be that long."""
    labels = [row["labels"] for row in rows]
    if "attention_mask" not in rows[0] or any(one.ndim != 1 for one in labels):
        return False
    if len(set(map(len, labels))) == 1 and set(torch.cat(labels).tolist()) <= {0, 1}:
        return False
    return all(len(row["labels"]) in (row["attention_mask"].numel(), row["attention_mask"].sum()) for row in rows)


def cut_text(text: str) -> str:
    """The start of a text, long enough for any limit on tokens. Tokenising all of a huge one would take gigabytes."""
    return text if len(text) <= MOST_CHARACTERS else text.lstrip()[:MOST_CHARACTERS]


def _plain(text: object, truncates: bool = True) -> str:
    if not isinstance(text, str):
        raise UserError(f"A text must be a string, not {text!r:.60}.")
    if len(text) > MOST_CHARACTERS and not truncates:
        raise UserError(f"A text has {len(text):,} characters, and without `truncation` may have {MOST_CHARACTERS:,}.")
    return unicodedata.normalize("NFC", cut_text(text))  # as tables are read


def vocabulary_digest(tokenizer: PreTrainedTokenizerBase) -> str:
    """Of the words and their ids. Tokens that were added later do not count."""
    size = tokenizer.vocab_size
    words = sorted((index, word) for word, index in tokenizer.get_vocab().items() if index < size)
    return hashlib.sha256(ascii(words).encode()).hexdigest()[:16]


def require_own_tokenizer(
    tokenizer: PreTrainedTokenizerBase, name: object, vocab_size: int | None = None, digest: str | None = None
) -> None:
    """`vocab_size` is that of the model `name`, and `digest` what its processor recorded, where they are known."""
    if tokenizer.vocab_size <= len(tokenizer.all_special_tokens):  # Transformers makes one of these if files are absent
        fault = "has no words: tokenizer.json is missing"
    elif vocab_size is not None and vocab_size < tokenizer.vocab_size != CASED_WORDS:
        fault = f"has {tokenizer.vocab_size:,} words, and the weights {vocab_size:,}"
    elif digest is not None and digest != vocabulary_digest(tokenizer):
        fault = "is not the one that was saved there: its vocabulary differs"
    else:
        return
    raise UserError(f"The tokenizer of {name} {fault}. Copy the model's own tokenizer files again.")


class UniterProcessor(ProcessorMixin):
    """A tokenizer, and the settings of the extractor whose features the model was trained on.

    Args:
        tokenizer: A BERT-style tokenizer.
        extractor: An extractor, its name or its settings. None means features of unknown origin: any regions are
            accepted, and photos are not.
        vocabulary: The digest that a saved processor keeps of its tokenizer. Another tokenizer is then refused.
        aligned: The model reads `text_features`, from the extractor's text tower, and `region_classes`.
        preferred: Settings that it extracts with where `extractor` leaves them open, and that it does not insist on.
    """

    _auto_class = "AutoProcessor"

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        extractor: str | Settings | Extractor | None = None,
        vocabulary: str | None = None,
        aligned: bool = False,
        preferred: Settings | None = None,
    ) -> None:
        super().__init__(tokenizer)
        require_own_tokenizer(tokenizer, tokenizer.name_or_path or "this processor", digest=vocabulary)
        extractor = load_extractor(extractor) if isinstance(extractor, str) else extractor
        self._loaded = self._given = extractor if isinstance(extractor, Extractor) else None
        self._device: Device = None
        self._runtime: str | None = None
        settings = extractor.settings if isinstance(extractor, Extractor) else extractor
        self.extractor, self.aligned = None if settings is None else dict(settings), aligned
        self.preferred = dict(preferred or {})

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **options: object) -> Self:
        """Also checks the tokenizer against the weights beside it."""
        name = os.fspath(pretrained_model_name_or_path)
        hub: Any = {option: options.pop(option) for option in HUB_OPTIONS if option in options}
        folder = model_folder(name, needs=(CONFIG, PROCESSOR_NAME, *TOKENIZER), **hub)
        loaded = super().from_pretrained(folder, **options)
        tokenizer = (loaded[0] if options.get("return_unused_kwargs") else loaded).tokenizer
        with suppress(OSError):  # a processor may be saved alone
            require_own_tokenizer(tokenizer, name, PreTrainedConfig.get_config_dict(folder)[0].get("vocab_size"))
        return loaded

    def save_pretrained(self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **options: Any) -> Any:
        """With its code. That of its extractor comes too, and no other's."""
        saved = super().save_pretrained(folder := Path(save_directory))
        file, _, kind = BUILT_IN.get(str((self.extractor or {}).get("name")), "").partition(".")
        if file and self._auto_class:  # without that, Transformers saves no code
            own, carried = str(Path(__file__).with_name(f"{file}.py")), folder / Path(__file__).name
            for needed in {own, *get_relative_import_files(own)}:
                shutil.copyfile(needed, folder / Path(needed).name)
            # Transformers fetches only the files that an import names.
            line = f"from .{file} import {kind}\n"
            carried.write_text(carried.read_text("utf-8").removesuffix(line) + line, "utf-8")
        if push_to_hub:
            self.push_to_hub(options.pop("repo_id", folder.name), **options)
        return saved

    def __getstate__(self) -> dict[str, object]:
        """Use leaves no trace in a copy, so `datasets` knows the processor again. Weights load where they are used."""
        return vars(self) | {"_loaded": self._given}

    def to_dict(self) -> dict[str, object]:
        bare = copy.copy(self)
        bare._loaded = bare._given = None  # the base class copies every attribute, weights included
        return ProcessorMixin.to_dict(bare) | {"vocabulary": vocabulary_digest(self.tokenizer)}

    @property
    def model_input_names(self) -> list[str]:
        names = ["input_ids", "attention_mask", "token_type_ids", "region_features", "region_positions", "region_mask"]
        return names + ["text_features", "region_classes"] * self.aligned

    def text_features(self, texts: Sequence[str]) -> torch.Tensor:
        """N,D: sentences in the space of the regions. As in training, an empty or masked one is all zeros."""
        mask = self.tokenizer.mask_token
        return self.get_extractor().text_vectors(["" if mask and mask in text else text for text in texts])

    def token_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Without special tokens."""
        bare = {"add_special_tokens": False, "return_attention_mask": False, "return_token_type_ids": False}
        return self.tokenizer(list(map(_plain, texts)), **bare, verbose=False)["input_ids"] if texts else []

    def text_inputs(self, texts: Sequence[Segments], limit: int, separators_lead: bool = True) -> Row:
        """A padded batch of CLS, then each segment and a SEP. Past `limit` tokens, the longest ones lose their ends.

        A SEP between two segments takes the type of the one that it leads into, as in VCR's fine-tuning, or of the one
        that it ends, as in its second-stage pre-training.
        """
        first, separator, ids, types, lengths = self.tokenizer.cls_token_id, self.tokenizer.sep_token_id, [], [], []
        for segments in texts:
            room = max(limit - len(segments) - 1, 0)
            kept = [min(len(segment), room) for segment in segments]
            while sum(kept) > room:
                kept[kept.index(max(kept))] -= 1
            ids.append(first)
            types.append(SEGMENT_TYPES[0])
            for place, (segment, length) in enumerate(zip(segments, kept, strict=True)):
                separator_place = min(place + separators_lead, len(segments) - 1)
                ids += [*segment[:length], separator]
                types += [SEGMENT_TYPES[place]] * length + [SEGMENT_TYPES[separator_place]]
            lengths.append(sum(kept) + len(segments) + 1)
        real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]

        def padded(values: list[int], fill: int) -> torch.Tensor:
            return torch.full(real.shape, fill).masked_scatter_(real, torch.tensor(values))

        ids_and_mask = {"input_ids": padded(ids, self.tokenizer.pad_token_id), "attention_mask": real.long()}
        return ids_and_mask | {"token_type_ids": padded(types, 0)}

    def region_inputs(self, photos: Sequence[Regions]) -> Row:
        """A padded batch of regions that have been checked."""
        return pad_regions(photos, self.aligned)

    def get_extractor(self, device: Device = None, runtime: str | None = None) -> Extractor:
        """The extractor itself, loaded on first use.

        Args:
            device: Where it runs from here on. At first that is a GPU where there is one.
            runtime: What runs it from here on, as for `load_extractor`.
        """
        if self.extractor is None:
            raise UserError("This checkpoint records no extractor, so it cannot read photos. Give it regions instead.")
        device, runtime = self._device if device is None else device, runtime or self._runtime
        if self._loaded is None or not same_extractor(self.extractor, self._loaded.settings):
            stated = {name: value for name, value in self.extractor.items() if value is not None}
            stated = {**(self.preferred or FIRST_SETTINGS.get(str(stated["name"]), {})), **stated}
            for name, value in stated.items():
                if is_by_content(revision := stated.get(name + REVISION)):
                    stated[name] = after_move(str(value), str(revision), Path(self.tokenizer.name_or_path))
            self._loaded = load_extractor(str(stated.pop("name")), device=device, runtime=runtime, **stated)
        self._loaded = self._loaded.running_on(device, runtime)
        self._device, self._runtime = device, runtime
        return self._loaded

    def use_weights(self, weights: str) -> None:
        """Take the extractor's `weights` from another place. If their content is recorded, it must be the same."""
        if self.extractor is None:
            raise UserError("This checkpoint records no extractor, so it takes no --weights.")
        extractor_class(str(self.extractor["name"]), {"weights": weights})
        revision = self.extractor.get("weights_revision")
        self.extractor |= {"weights": weights, "weights_revision": revision if is_by_content(revision) else None}
        self._loaded = self._given = None

    def __call__(
        self,
        images: object = None,
        text: object = None,
        *,
        regions: object = None,
        boxes: object = None,
        choices: object = None,
        **kwargs: Unpack[ProcessingKwargs],  # type: ignore[misc]
    ) -> BatchFeature:
        """By default a padded batch of tensors. A single text or photo is repeated to match several of the other.

        Args:
            images: A path, PIL image or array; a list of them; or, for NLVR2, a list of pairs. Or a dataset's row or
                batch, with the columns `image` (or `images`, a pair), `text` (or `question`), `boxes` and `choices`.
            text: A sentence or a list of them.
            regions: `Regions` in place of `images`, nested in the same way.
            boxes: Pixel boxes (x1, y1, x2, y2) to describe instead of detected ones: one list for each photo.
            choices: For multiple choice, a list of answers for each text.
            kwargs: As for a tokenizer: `padding`, `truncation`, `max_length`, `pad_to_multiple_of`, `return_tensors`,
                `is_split_into_words` and so on. Without padding, the result is lists. Also `text_features`: what the
                method of that name gave for these texts before, so that the text tower need not run.
        """
        if is_row(images):
            return self._encode_columns(images, kwargs)
        if images is not None and regions is not None:
            raise UserError("Give `images` or `regions`, not both.")
        if boxes is not None and images is None:
            raise UserError("`boxes` need `images`: the features of stored regions are already fixed.")
        text_features = kwargs.pop("text_features", None)
        options = self._text_options(kwargs)
        parts = [] if text is None else [self._text_rows(text, choices, text_features, options)]
        if images is not None or regions is not None:
            parts.append(self._region_rows(self._extract(images, boxes) if regions is None else regions))
        if not parts:
            raise UserError("Give `text`, `images` or `regions`.")
        counts = list(map(len, parts))
        if min(counts) not in (1, max(counts)):
            raise UserError(f"There are {counts[0]} texts but {counts[1]} photos. Give as many of each, or just one.")
        rows = [parts[0][place % counts[0]] | parts[-1][place % counts[-1]] for place in range(max(counts))]
        if (padding := options.get("padding", True)) in (False, None, "do_not_pad"):
            lists = {name: [row[name].tolist() for row in rows] for name in rows[0]}
            return BatchFeature(lists, options.get("return_tensors"))
        sizes = options.get("max_length"), options.get("pad_to_multiple_of")
        return self.pad(rows, padding, *sizes, options.get("return_tensors", "pt"))

    def pad(
        self,
        rows: Sequence[Mapping[str, object]] | Mapping[str, Sequence[object]],
        padding: bool | str = True,
        max_length: int | None = None,
        pad_to_multiple_of: int | None = None,
        return_tensors: str | None = "pt",
    ) -> BatchFeature:
        """One batch from rows that this processor made. `label` becomes `labels`; those of tokens are padded with -100.

        Args:
            rows: A list of rows, or their columns, such as a slice of a dataset.
            padding: "max_length" pads text to `max_length`; otherwise it is padded to the batch's longest.
            max_length: By default the tokenizer's limit.
            pad_to_multiple_of: Round the text's length up to a multiple of this.
            return_tensors: "pt", "np", or None for lists.
        """
        if isinstance(rows, Mapping):
            rows = [dict(zip(rows, cells, strict=True)) for cells in zip(*rows.values(), strict=True)]
        least = self._token_limit(max_length) if padding == "max_length" else 0
        batch = pad_rows(list(rows), self.tokenizer.pad_token_id, least, pad_to_multiple_of)
        return BatchFeature(batch if return_tensors else {name: batch[name].tolist() for name in batch}, return_tensors)

    def _token_limit(self, max_length: int | None) -> int:
        return max_length or min(self.tokenizer.model_max_length, BERT_POSITIONS)

    def _text_options(self, kwargs: ProcessingKwargs) -> TextKwargs:
        known = {*ProcessingKwargs.__annotations__, *TextKwargs.__annotations__, "common_kwargs"}
        options = self._merge_kwargs(ProcessingKwargs, **kwargs)["text_kwargs"]
        refused = [*kwargs.keys() - known, *filter(options.get, UNSUPPORTED_OPTIONS)]
        if refused or options.get("padding_side") == "left":
            raise UserError(f"UNITER's processor takes no `{min(refused, default='padding_side=left')}`.")
        return options

    def _text_rows(self, text: object, choices: object, features: object, options: TextKwargs) -> list[Row]:
        truncates = options.get("truncation", True) not in (False, None, "do_not_truncate")
        limit = self._token_limit(options.get("max_length")) if truncates else 4 * MOST_CHARACTERS
        passed = {name: options[name] for name in PASSED_ON if name in options} | {"verbose": False}
        plain = partial(_plain, truncates=truncates)
        describe = self.text_features if features is None else partial(_one_for_each, features)
        if options.get("is_split_into_words"):
            sentences = [text] if depth(text) == 1 else listed(text)
            texts: list[Any] = [list(map(plain, listed(words)[:MOST_CHARACTERS])) for words in sentences]
        else:
            texts = list(map(plain, listed(text)))
        if not texts:
            raise UserError("`text` must be a string or a non-empty list of strings.")
        if choices is None:
            rows, lengths = self._alone(texts, passed, limit)
            whole = [one if isinstance(one, str) else " ".join(one) for one in texts]
            vectors: Iterable[torch.Tensor] = describe(whole) if self.aligned else []
        else:
            given = [choices] * len(texts) if depth(choices) < 2 else listed(choices)
            each = [list(map(plain, listed(answers))) for answers in given]
            if len(each) != len(texts) or not all(each):
                raise UserError(f"`choices` must hold a list of answers for each of the {len(texts)} texts.")
            questions = self.tokenizer(texts, **passed | {"add_special_tokens": False})["input_ids"]
            pairs = [list(product([ids], self.token_ids(its))) for ids, its in zip(questions, each, strict=True)]
            rows = [self.text_inputs(its, limit) for its in pairs]
            lengths = [len(question) + len(answer) + 3 for question, answer in chain(*pairs)]
            vectors = list(map(describe, each)) if self.aligned else []
        if "truncation" not in options and (cut := sum(length > limit for length in lengths)):
            logger.warning(f"Truncated {cut} texts to {limit} tokens.")
        for row, vector in zip(rows, vectors, strict=False):
            row["text_features"] = vector
        return rows

    def _alone(self, texts: list[Any], options: Mapping[str, object], limit: int) -> tuple[list[Row], list[int]]:
        """It truncates by itself, since a tokenizer that was once told to would be saved with that setting."""
        encoded = self.tokenizer(texts, **options, return_token_type_ids=True)
        lengths, ending = list(map(len, encoded["input_ids"])), int(bool(options.get("add_special_tokens", True)))
        for values in chain(*encoded.values()):
            del values[limit - ending : len(values) - ending]
        return [{name: torch.tensor(encoded[name][n]).long() for name in encoded} for n in range(len(texts))], lengths

    def _encode_columns(self, columns: Mapping[str, object], kwargs: ProcessingKwargs) -> BatchFeature:
        """For `Dataset.map`, which wants lists for a batch, and no batch for a row."""
        inputs = {ours: columns[name] for name, ours in COLUMNS.items() if columns.get(name) is not None}
        if "images" not in inputs:
            raise UserError(f"The dataset needs the column `image`, or `images`. It has: {', '.join(columns)}.")
        options = {"padding": False, **kwargs}
        if is_several(inputs["images"]) and not isinstance(inputs.get("text"), str):
            return self(**inputs, **options)
        encoded = self(**{name: [cell] for name, cell in inputs.items()}, **options)
        return BatchFeature({name: rows[0] for name, rows in encoded.items()})

    def _extract(self, images: object, boxes: object) -> object:
        """`Regions`, nested as the images are."""
        if not is_several(images):
            is_wrapped = depth(boxes) == 3 and len(listed(boxes)) == 1
            return self.get_extractor()(images, listed(boxes)[0] if is_wrapped else boxes)
        images = list(images)
        each = [boxes] * len(images) if boxes is None or (len(images) == 1 and depth(boxes) == 2) else listed(boxes)
        if len(each) != len(images):
            raise UserError(f"There are {len(images)} photos but {len(each)} lists of boxes.")
        return list(map(self._extract, images, each))

    def _region_rows(self, regions: object) -> list[Row]:
        examples = [listed(example) for example in listed(regions)]
        if {len(example) for example in examples} not in ({1}, {2}):
            raise UserError("Give one photo, a list of photos, or a list of pairs of photos.")
        photos = cast(list[Regions], [photo for example in examples for photo in example])
        for place, photo in enumerate(photos):
            if not hasattr(photo, "positions"):  # a checkpoint's copy of this code has a class of its own
                raise UserError(f"`regions` must hold Regions objects, not a {type(photo).__name__}.")
            require_same_extractor(self.extractor, photo.extractor, "This checkpoint", "the given regions")
            photo.check(f"photo {place}")
            if self.aligned and photo.class_probs is None and "detector" in (self.extractor or {}):
                logger.warning_once("Regions without `class_probs` give no `region_classes`: nothing in them is named.")
            if photo.features.shape[1] != photos[0].features.shape[1]:
                raise UserError("The photos' features differ in width: they come from different extractors.")
        if len(photos) > len(examples):
            return [self.region_inputs(pair) for pair in zip(photos[::2], photos[1::2], strict=True)]
        return [{name: one[0] for name, one in self.region_inputs([photo]).items()} for photo in photos]


def _one_for_each(given: object, texts: Sequence[str]) -> torch.Tensor:
    features = torch.as_tensor(given, dtype=torch.float32)
    if features.ndim != 2 or len(features) != len(texts):
        raise UserError(f"`text_features` has the shape {tuple(features.shape)}. Give one row for each text.")
    return features


@dataclass
class UniterDataCollator:
    """Pads rows that the processor made, as in `Dataset.map`, together with their `label` or `labels`.

    Args:
        processor: The one that made the rows.
        padding: "max_length" pads text to `max_length`; otherwise it is padded to the batch's longest.
        max_length: By default the tokenizer's limit.
        pad_to_multiple_of: Round the text's length up to a multiple of this.
    """

    processor: UniterProcessor
    padding: bool | str = True
    max_length: int | None = None
    pad_to_multiple_of: int | None = None

    @property
    def tokenizer(self) -> UniterProcessor:
        """`Trainer` saves this beside the weights if it was given no `processing_class`."""
        return self.processor

    def __call__(self, rows: Sequence[Mapping[str, object]]) -> dict[str, torch.Tensor]:
        return dict(self.processor.pad(rows, self.padding, self.max_length, self.pad_to_multiple_of))
