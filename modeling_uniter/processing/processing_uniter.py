"""Text and photos to model inputs."""

import io
import os
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self, TypeGuard, Unpack

import torch
from transformers import BatchFeature, PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin
from transformers.processing_utils import ProcessingKwargs, TextKwargs
from transformers.utils import logging

from .errors import UserError
from .extractor_base import REVISION, Extractor, Settings, require_same_extractor, same_extractor
from .extractors import extractor_class, load_extractor
from .model_names import after_move, is_by_content
from .padding import Row, pad_rows
from .regions import Regions, pad_regions
from .text_layout import MOST_CHARACTERS, cut_text, join_segments, pad_text
from .vocabulary import require_own_tokenizer, vocabulary_digest

logger = logging.get_logger(__name__)

BERT_POSITIONS = 512
HUB_OPTIONS = ("subfolder", "revision", "token", "cache_dir", "local_files_only")
TOKENIZER_OPTIONS = {
    "add_special_tokens",
    "is_split_into_words",
    "return_offsets_mapping",
    "return_special_tokens_mask",
}
UNSUPPORTED_OPTIONS = {"text_pair", "text_target", "text_pair_target", "stride", "return_overflowing_tokens"}


class UniterProcessor(ProcessorMixin):
    """A tokenizer, and the settings of the extractor whose features the model was trained on.

    Args:
        tokenizer: A BERT-style tokenizer.
        extractor: An extractor, its name or its settings. None means features of unknown origin: any regions are
            accepted, and photos are not.
        vocabulary: The digest that a saved processor keeps of its tokenizer. Another tokenizer is then refused.
    """

    _auto_class = "AutoProcessor"

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        extractor: str | Settings | Extractor | None = None,
        vocabulary: str | None = None,
    ) -> None:
        super().__init__(tokenizer)
        require_own_tokenizer(tokenizer, tokenizer.name_or_path or "this processor", digest=vocabulary)
        extractor = load_extractor(extractor) if isinstance(extractor, str) else extractor
        self._loaded = extractor if isinstance(extractor, Extractor) else None
        settings = extractor.settings if isinstance(extractor, Extractor) else extractor
        self.extractor = None if settings is None else dict(settings)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **options: object) -> Self:
        """Also checks the tokenizer against the weights beside it."""
        loaded = super().from_pretrained(pretrained_model_name_or_path, **options)
        hub = {name: options[name] for name in HUB_OPTIONS if name in options}
        config, _ = PreTrainedConfig.get_config_dict(pretrained_model_name_or_path, **hub)
        tokenizer = (loaded[0] if options.get("return_unused_kwargs") else loaded).tokenizer
        require_own_tokenizer(tokenizer, pretrained_model_name_or_path, config.get("vocab_size"))
        return loaded

    def to_dict(self) -> dict[str, object]:
        loaded, self._loaded = self._loaded, None  # the base class copies every attribute, weights included
        try:
            return super().to_dict() | {"vocabulary": vocabulary_digest(self.tokenizer)}
        finally:
            self._loaded = loaded

    @property
    def model_input_names(self) -> list[str]:
        return ["input_ids", "attention_mask", "token_type_ids", "region_features", "region_positions", "region_mask"]

    def get_extractor(self, device: str | torch.device | None = None) -> Extractor:
        """The extractor itself, loaded on first use.

        Args:
            device: Where it runs from here on. At first that is a GPU where there is one.
        """
        if self.extractor is None:
            raise UserError("This checkpoint records no extractor, so it cannot read photos. Give it regions instead.")
        if self._loaded is None or not same_extractor(self.extractor, self._loaded.settings):
            stated = {name: value for name, value in self.extractor.items() if value is not None}
            for name, value in stated.items():
                if is_by_content(revision := stated.get(name + REVISION)):
                    stated[name] = after_move(str(value), str(revision), Path(self.tokenizer.name_or_path))
            self._loaded = load_extractor(str(stated.pop("name")), device=device, **stated)
        elif device is not None and torch.device(device) != torch.device(self._loaded.device):
            self._loaded = replace(self._loaded, device=str(device))
        return self._loaded

    def use_weights(self, weights: str) -> None:
        """Take the extractor's `weights` from another place. If their content is recorded, it must be the same."""
        if self.extractor is None:
            raise UserError("This checkpoint records no extractor, so it takes no --weights.")
        extractor_class(str(self.extractor["name"]), ["weights"])
        revision = self.extractor.get("weights_revision")
        self.extractor |= {"weights": weights, "weights_revision": revision if is_by_content(revision) else None}
        self._loaded = None

    def __call__(
        self,
        images: object = None,
        text: str | Sequence[str] | Sequence[Sequence[str]] | None = None,
        *,
        regions: object = None,
        boxes: object = None,
        choices: Sequence[str] | Sequence[Sequence[str]] | None = None,
        **kwargs: Unpack[ProcessingKwargs],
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
                `is_split_into_words` and so on. Without padding, the result is lists.
        """
        if isinstance(images, Mapping) and not is_picture_cell(images):
            return self._encode_columns(images, kwargs)
        if images is not None and regions is not None:
            raise UserError("Give `images` or `regions`, not both.")
        if boxes is not None and images is None:
            raise UserError("`boxes` need `images`: the features of stored regions are already fixed.")
        options = self._text_options(kwargs)
        parts = [] if text is None else [self._text_rows(text, choices, options)]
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

    def _encode_columns(self, columns: Mapping[str, object], kwargs: ProcessingKwargs) -> BatchFeature:
        """For `Dataset.map`, which wants lists for a batch, and no batch for a row."""
        photos, text = (
            columns.get(name, columns.get(other)) for name, other in (("image", "images"), ("text", "question"))
        )
        if photos is None:
            raise UserError(f"The dataset needs the column `image`, or `images`. It has: {', '.join(columns)}.")
        is_row = isinstance(text, str) or not is_several(photos)
        inputs = {"images": photos, "text": text, "boxes": columns.get("boxes"), "choices": columns.get("choices")}
        inputs = {name: [cell] if is_row else cell for name, cell in inputs.items() if cell is not None}
        encoded = self(**inputs, **({"padding": False} | kwargs))
        return BatchFeature({name: rows[0] for name, rows in encoded.items()}) if is_row else encoded

    def _text_rows(self, text: Sequence[object], choices: Sequence[object] | None, options: TextKwargs) -> list[Row]:
        truncates = options.get("truncation", True) not in (False, None, "do_not_truncate")
        limit = self._token_limit(options.get("max_length")) if truncates else 2 * MOST_CHARACTERS
        of_words = bool(options.get("is_split_into_words"))
        texts = [text] if isinstance(text, str) or (of_words and text and isinstance(text[0], str)) else list(text)
        if not texts:
            raise UserError("`text` must be a string or a non-empty list of strings.")
        texts = [[_plain(word, truncates) for word in one] if of_words else _plain(one, truncates) for one in texts]
        chosen = {name: value for name, value in options.items() if name in TOKENIZER_OPTIONS}
        if choices is None:
            encoded = self.tokenizer(texts, **chosen, return_token_type_ids=True, verbose=False)
            lengths, ending = list(map(len, encoded["input_ids"])), int(chosen.get("add_special_tokens", True))
            rows = [
                {name: _shortened(column[place], limit, ending) for name, column in encoded.items()}
                for place in range(len(texts))
            ]
        else:
            choices = [choices] * len(texts) if len(choices) and isinstance(choices[0], str) else choices
            if len(choices) != len(texts) or not all(map(len, choices)):
                raise UserError(f"`choices` must hold a list of answers for each of the {len(texts)} texts.")
            bare = {"add_special_tokens": False, "verbose": False}
            rows, lengths = [], []
            for question, given in zip(self.tokenizer(texts, **chosen | bare)["input_ids"], choices, strict=True):
                answers = self.tokenizer([_plain(answer, truncates) for answer in given], **bare)["input_ids"]
                joined = [join_segments([question, answer], self.tokenizer, limit) for answer in answers]
                rows.append(pad_text(joined, self.tokenizer.pad_token_id))
                lengths += [len(question) + len(answer) + 3 for answer in answers]
        if "truncation" not in options and (cut := sum(length > limit for length in lengths)):
            logger.warning(f"Truncated {cut} texts to {limit} tokens.")
        return rows

    def _extract(self, images: object, boxes: object) -> Regions | list[object]:
        if not is_several(images):
            return self.get_extractor()(images, boxes[0] if depth(boxes) == 3 and len(boxes) == 1 else boxes)
        images = list(images)
        if boxes is None or (len(images) == 1 and depth(boxes) == 2):
            boxes = [boxes] * len(images)
        if len(boxes) != len(images):
            raise UserError(f"There are {len(images)} photos but {len(boxes)} lists of boxes.")
        return [self._extract(image, its_boxes) for image, its_boxes in zip(images, boxes, strict=True)]

    def _region_rows(self, regions: object) -> list[Row]:
        batch = list(regions) if is_several(regions) else [regions]
        paired = bool(batch) and is_several(batch[0])
        if not batch or (paired and any(not is_several(pair) or len(pair) != 2 for pair in batch)):
            raise UserError("Give one photo, a list of photos, or a list of pairs of photos.")
        photos: list[Regions] = [photo for pair in batch for photo in pair] if paired else batch
        for place, photo in enumerate(photos):
            if not hasattr(photo, "positions"):  # a checkpoint's copy of this code has a class of its own
                raise UserError(f"`regions` must hold Regions objects, not a {type(photo).__name__}.")
            require_same_extractor(self.extractor, photo.extractor, "This checkpoint", "the given regions")
            photo.check(f"photo {place}")
            if photo.features.shape[1] != photos[0].features.shape[1]:
                raise UserError("The photos' features differ in width: they come from different extractors.")
        if paired:
            return list(map(pad_regions, batch))
        return [{name: one[0] for name, one in pad_regions([photo]).items()} for photo in photos]


def _plain(text: object, may_cut: bool) -> str:
    if not isinstance(text, str):
        raise UserError(f"A text must be a string, not {text!r:.60}.")
    if len(text) > MOST_CHARACTERS and not may_cut:
        raise UserError(f"A text has {len(text):,} characters. Without `truncation` it may have {MOST_CHARACTERS:,}.")
    return unicodedata.normalize("NFC", cut_text(text))  # as tables are read


def _shortened(values: list[int], limit: int, ending: int) -> torch.Tensor:
    kept = values if len(values) <= limit else values[: limit - ending] + values[len(values) - ending :]
    return torch.tensor(kept, dtype=torch.long)


def is_picture_cell(value: Mapping[str, object]) -> bool:
    """`datasets` holds an undecoded picture as a dictionary."""
    return set(value) == {"bytes", "path"}


def is_several(values: object) -> TypeGuard[Iterable[object]]:
    """True of a list, a dataset's column or a stack of arrays; false of one picture."""
    is_collection = isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping | io.IOBase)
    return is_collection and getattr(values, "ndim", 1) in (1, 4)


def depth(nested: object) -> int:
    """How deeply lists, a dataset's columns or an array's axes nest."""
    if hasattr(nested, "ndim"):
        return nested.ndim
    if not (is_several(nested) and hasattr(nested, "__getitem__")):
        return 0
    return 1 + depth(next(iter(nested), None))
