"""An explanation as one self-contained page. Users' text reaches it only as JSON, which the script sets as text."""

import base64
import json
from importlib import resources
from typing import TYPE_CHECKING

import torch

from .thumbnails import data_url

if TYPE_CHECKING:
    from .explanation import Explanation

LARGEST_PHOTO = (1024, 1024)


def page_of(explanation: "Explanation") -> str:
    width, height = explanation.photo.size
    data = {
        "words": explanation.words,
        "regions": explanation.region_names,
        "boxes": (explanation.boxes / torch.tensor([width, height] * 2)).tolist(),
        "photo": data_url(explanation.photo, LARGEST_PHOTO),
        "aspect": width / height,
        "layers": explanation.words_to_regions.shape[0],
        "heads": explanation.words_to_regions.shape[1],
        "layer": explanation.layer or 0,
        "head": explanation.head or 0,
        "plan": _packed(explanation.plan),
        "wordsToRegions": _packed(explanation.words_to_regions),
        "regionsToWords": _packed(explanation.regions_to_words),
    }
    template = (resources.files(__package__) / "explanation.html").read_text("utf-8")
    return template.replace("EXPLANATION", json.dumps(data).replace("<", "\\u003c"))


def _packed(values: torch.Tensor) -> str:
    return base64.b64encode(values.numpy().astype("<f4").tobytes()).decode()
