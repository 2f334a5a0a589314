"""What every extractor shares: settings that identify its features, and the photo-to-regions call."""

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar

import torch
from PIL import Image
from transformers.utils import cached_file
from transformers.utils.hub import extract_commit_hash

from .errors import UserError
from .photo import load_photo
from .regions import Regions, checked_boxes


@dataclass
class Extractor:
    """A photo goes in, `Regions` come out. The dataclass fields, except `device`, are the settings."""

    name: ClassVar[str]
    _: KW_ONLY
    device: str = "cpu"

    @property
    def settings(self) -> dict[str, Any]:
        return {"name": self.name} | {f.name: getattr(self, f.name) for f in fields(self) if f.name != "device"}

    @property
    def class_names(self) -> list[str] | None:
        """Names of the columns of `class_probs`, background first."""
        return None

    def load(self, detect: bool) -> None:
        """Load the weights now rather than at the first photo, which several threads may reach at once."""

    def __call__(self, photo: Any, boxes: Any = None) -> Regions:
        """The regions that the extractor finds or, with `boxes`, exactly those, in their order."""
        image = load_photo(photo)
        with torch.no_grad():
            regions = self.find(image) if boxes is None else self.describe(image, checked_boxes(boxes, image.size))
        # Rounded as a store rounds, so that a raw photo and its stored regions give the same result.
        regions.features = regions.features.half()
        regions.class_probs = None if regions.class_probs is None else regions.class_probs.half()
        regions.extractor = self.settings
        return regions

    def find(self, image: Image.Image) -> Regions:
        raise NotImplementedError

    def describe(self, image: Image.Image, boxes: torch.Tensor) -> Regions:
        raise NotImplementedError

    def require_positive(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) < 1:
                raise UserError(f"The {self.name} extractor's {name} must be at least 1, not {getattr(self, name)}.")


def pin_model(name: str, revision: str | None, file_name: str = "config.json") -> tuple[str, str | None]:
    """A model's name and revision in a form that finds the same weights later, from any directory."""
    if os.path.exists(name):
        return os.path.abspath(name), revision
    return name, revision or extract_commit_hash(cached_file(name, file_name), None)


def describe_extractor(settings: Mapping[str, Any]) -> str:
    details = ", ".join(f"{key}={value}" for key, value in settings.items() if key != "name" and value is not None)
    return f"'{settings['name']}' ({details})" if details else f"'{settings['name']}'"


def require_same_extractor(
    expected: Mapping[str, Any] | None, found: Mapping[str, Any] | None, owner: str, source: str
) -> None:
    """Refuse features of another extractor. Features or models of unknown origin pass."""
    if expected is None or found is None:
        return
    stated = [key for key in expected if expected[key] is not None and found.get(key) is not None]
    if any(expected[key] != found[key] for key in stated):
        raise UserError(
            f"{owner} uses features of the extractor {describe_extractor(expected)}, but those of {source} come "
            f"from {describe_extractor(found)}. Extract the photos again with the same extractor and settings."
        )
