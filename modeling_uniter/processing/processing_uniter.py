"""Text and photos to model inputs."""

import copy
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack, cast

import torch
from transformers import BatchFeature, PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin
from transformers.processing_utils import ProcessingKwargs, TextKwargs
from transformers.utils import PROCESSOR_NAME, logging

from .errors import UserError
from .extractor_base import REVISION, Extractor, Settings, require_same_extractor, same_extractor
from .extractors import extractor_class, load_extractor
from .model_names import CONFIG, TOKENIZER, after_move, is_by_content, model_folder
from .nesting import depth, is_row, is_several, listed
from .padding import COLUMNS, Row, pad_rows
from .regions import Regions, pad_regions
from .text_rows import TextRows
from .vocabulary import require_own_tokenizer, vocabulary_digest

logger = logging.get_logger(__name__)

BERT_POSITIONS = 512
# What the first starter, and what the stock Trainer made of it, learnt with and did not state.
FIRST_SETTINGS = {"aligned": {"detector_size": 320, "threshold": 0.5, "min_boxes": 0, "max_boxes": 20}}
HUB_OPTIONS = ("subfolder", "revision", "token", "cache_dir", "local_files_only")
UNSUPPORTED_OPTIONS = {"text_pair", "text_target", "text_pair_target", "stride", "return_overflowing_tokens"}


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
        self._device: str | torch.device | None = None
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
        """N,D: sentences in the space of the regions. An empty one is all zeros."""
        return self.get_extractor().text_vectors(texts)

    def get_extractor(self, device: str | torch.device | None = None, runtime: str | None = None) -> Extractor:
        """The extractor itself, loaded on first use.

        Args:
            device: Where it runs from here on. At first that is a GPU where there is one.
            runtime: What runs it from here on, as for `load_extractor`.
        """
        if self.extractor is None:
            raise UserError("This checkpoint records no extractor, so it cannot read photos. Give it regions instead.")
        device, runtime = device or self._device, runtime or self._runtime
        if self._loaded is None or not same_extractor(self.extractor, self._loaded.settings):
            stated = {name: value for name, value in self.extractor.items() if value is not None}
            stated = {**(self.preferred or FIRST_SETTINGS.get(str(stated["name"]), {})), **stated}
            for name, value in stated.items():
                if is_by_content(revision := stated.get(name + REVISION)):
                    stated[name] = after_move(str(value), str(revision), Path(self.tokenizer.name_or_path))
            self._loaded = load_extractor(str(stated.pop("name")), device=device, runtime=runtime, **stated)
        elif device is not None and torch.device(device) != torch.device(self._loaded.device):
            self._loaded = replace(self._loaded, device=str(device))
        if runtime not in (None, self._loaded.runtime):
            self._loaded = replace(self._loaded, runtime=runtime)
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
        limit = self._token_limit(options.get("max_length"))
        describe = self.text_features if text_features is None else partial(_one_for_each, text_features)
        text_rows = TextRows(self.tokenizer, options, limit, describe if self.aligned else None)
        parts = [] if text is None else [text_rows(text, choices)]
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
            return [pad_regions(pair, self.aligned) for pair in zip(photos[::2], photos[1::2], strict=True)]
        return [{name: one[0] for name, one in pad_regions([photo], self.aligned).items()} for photo in photos]


def _one_for_each(given: object, texts: Sequence[str]) -> torch.Tensor:
    features = torch.as_tensor(given, dtype=torch.float32)
    if features.ndim != 2 or len(features) != len(texts):
        raise UserError(f"`text_features` has the shape {tuple(features.shape)}. Give one row for each text.")
    return features
