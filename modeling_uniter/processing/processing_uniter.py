"""Text and photos to model inputs."""

import io
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import BatchFeature, ProcessorMixin
from transformers.utils import logging

from .errors import UserError
from .extractor_base import REVISION, Extractor, require_same_extractor, same_extractor
from .extractors import extractor_class, load_extractor
from .model_names import after_move, is_by_content
from .regions import Regions, pad_region_pairs, pad_regions
from .text_layout import join_segments, pad_choices, pad_text, widen_text

logger = logging.get_logger(__name__)

BERT_POSITIONS = 512


class UniterProcessor(ProcessorMixin):
    """A tokenizer, and the settings of the extractor whose features the model was trained on.

    Args:
        tokenizer: A BERT-style tokenizer.
        extractor: An extractor, its name or its settings. None means features of unknown origin: any regions are
            accepted, and photos are not.
    """

    _auto_class = "AutoProcessor"

    def __init__(self, tokenizer: Any, extractor: str | Mapping[str, Any] | Extractor | None = None) -> None:
        super().__init__(tokenizer)
        extractor = load_extractor(extractor) if isinstance(extractor, str) else extractor
        self._loaded = extractor if isinstance(extractor, Extractor) else None
        settings = extractor.settings if isinstance(extractor, Extractor) else extractor
        self.extractor = None if settings is None else dict(settings)

    def to_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        loaded, self._loaded = self._loaded, None  # the base class copies every attribute, weights included
        try:
            return super().to_dict(*args, **kwargs)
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
        images: Any = None,
        text: str | Sequence[str] | None = None,
        *,
        regions: Any = None,
        boxes: Any = None,
        choices: Sequence[Any] | None = None,
        max_length: int | None = None,
        return_tensors: str = "pt",
        padding: bool | str = True,
        truncation: bool = True,
    ) -> BatchFeature:
        """A padded batch. A single text or photo is repeated to match several of the other.

        Args:
            images: A path, PIL image or array; a list of them; or, for NLVR2, a list of pairs.
            text: A sentence or a list of them.
            regions: `Regions` in place of `images`, nested in the same way.
            boxes: Pixel boxes (x1, y1, x2, y2) to describe instead of detected ones: one list for each photo.
            choices: For multiple choice, a list of answers for each text.
            max_length: Most text tokens; the tokenizer's limit by default.
            padding: "max_length" pads text to that limit; anything else, to the batch's longest.
            truncation: Accepted as elsewhere in Transformers. Text is always truncated.
        """
        if images is not None and regions is not None:
            raise UserError("Give `images` or `regions`, not both.")
        if boxes is not None and images is None:
            raise UserError("`boxes` need `images`: the features of stored regions are already fixed.")
        parts = []
        if text is not None:
            limit = max_length or min(self.tokenizer.model_max_length, BERT_POSITIONS)
            encoded = self._encode_text(text, choices, limit)
            parts.append(
                widen_text(encoded, limit, self.tokenizer.pad_token_id) if padding == "max_length" else encoded
            )
        if images is not None or regions is not None:
            parts.append(self._encode_regions(self._extract(images, boxes) if regions is None else regions))
        if not parts:
            raise UserError("Give `text`, `images` or `regions`.")
        counts = [len(next(iter(part.values()))) for part in parts]
        if min(counts) not in (1, max(counts)):
            raise UserError(f"There are {counts[0]} texts but {counts[1]} photos. Give as many of each, or just one.")
        inputs = {
            name: tensor.expand(max(counts), *tensor.shape[1:]).contiguous()
            for part in parts
            for name, tensor in part.items()
        }
        return BatchFeature(inputs, tensor_type=return_tensors)

    def _encode_text(self, text: Any, choices: Any, limit: int) -> dict[str, torch.Tensor]:
        texts = [text] if isinstance(text, str) else list(text)
        if not texts or not all(isinstance(sentence, str) for sentence in texts):
            raise UserError("`text` must be a string or a non-empty list of strings.")

        def tokens(sentences: Sequence[str]) -> list[list[int]]:
            composed = [unicodedata.normalize("NFC", sentence) for sentence in sentences]  # as tables are read
            return self.tokenizer(composed, add_special_tokens=False, verbose=False)["input_ids"]

        if choices is None:
            groups = [[[ids]] for ids in tokens(texts)]
        else:
            choices = [choices] * len(texts) if isinstance(choices[0], str) else choices
            groups = [
                [[question, answer] for answer in tokens(answers)]
                for question, answers in zip(tokens(texts), choices, strict=True)
            ]
        if cut := sum(sum(map(len, row)) + len(row) + 1 > limit for group in groups for row in group):
            logger.warning(f"Truncated {cut} texts to {limit} tokens.")
        rows = [[join_segments(segments, self.tokenizer, limit) for segments in group] for group in groups]
        if choices is None:
            return pad_text([group[0] for group in rows], self.tokenizer.pad_token_id)
        return pad_choices(rows, self.tokenizer.pad_token_id)

    def _extract(self, images: Any, boxes: Any) -> Any:
        if not _is_several(images):
            return self.get_extractor()(images, boxes[0] if _depth(boxes) == 3 and len(boxes) == 1 else boxes)
        images = list(images)
        if boxes is None or (len(images) == 1 and _depth(boxes) == 2):
            boxes = [boxes] * len(images)
        if len(boxes) != len(images):
            raise UserError(f"There are {len(images)} photos but {len(boxes)} lists of boxes.")
        return [self._extract(image, its_boxes) for image, its_boxes in zip(images, boxes, strict=True)]

    def _encode_regions(self, regions: Any) -> dict[str, torch.Tensor]:
        batch = list(regions) if _is_several(regions) else [regions]
        paired = bool(batch) and isinstance(batch[0], list | tuple)
        if not batch or (paired and any(len(pair) != 2 for pair in batch)):
            raise UserError("Give one photo, a list of photos, or a list of pairs of photos.")
        photos: list[Regions] = [photo for pair in batch for photo in pair] if paired else batch
        for place, photo in enumerate(photos):
            if not hasattr(photo, "check"):  # a checkpoint's copy of this code has a class of its own
                raise UserError(f"`regions` must hold Regions objects, not a {type(photo).__name__}.")
            require_same_extractor(self.extractor, photo.extractor, "This checkpoint", "the given regions")
            photo.check(f"photo {place}")
            if photo.features.shape[1] != photos[0].features.shape[1]:
                raise UserError("The photos' features differ in width: they come from different extractors.")
        return pad_region_pairs(batch) if paired else pad_regions(batch)


def _is_several(photos: Any) -> bool:
    """True of a list, a dataset's column or a stack of arrays; false of one picture."""
    is_collection = isinstance(photos, Iterable) and not isinstance(photos, str | bytes | Mapping | io.IOBase)
    return is_collection and getattr(photos, "ndim", 1) in (1, 4)


def _depth(nested: Any) -> int:
    if hasattr(nested, "ndim"):
        return nested.ndim
    return 1 + _depth(nested[0]) if isinstance(nested, list | tuple) and nested else 0
