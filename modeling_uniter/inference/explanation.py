"""`uniter explain` as a function: which regions go with which words."""

import html
import io
import os
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from ..data.keys import missing_image_advice
from ..data.photos import image_key
from ..model.transport import word_region_alignment
from ..processing.photo import load_photo
from ..processing.regions import Regions
from ..runtime.errors import UserError
from ..runtime.files import PathLike, replacing, require_other_file
from ..tasks.running import forward
from ..training.inputs import open_regions
from .explanation_page import page_of
from .explanation_picture import draw_explanation
from .opening import Model, on_device

MOST_TOKENS, MOST_REGIONS = 128, 256
FORMATS = (".html", ".htm", ".png")


@dataclass(eq=False)
class Explanation:
    """How the W words of a text and the K regions of a photo bear on each other. A notebook shows it as a page.

    `[CLS]` and `[SEP]` take part in the computation, but are not among the words.

    Args:
        boxes: K,4 as x1, y1, x2, y2 in the photo's pixels.
        plan: W,K: the mass that optimal transport moves between the last layer's states.
        words_to_regions, regions_to_words: Attention, as layers,heads,W,K and layers,heads,K,W.
        layer, head: The attention that is shown first, counted from 1. None is the mean over all.
    """

    words: list[str]
    region_names: list[str]
    photo: Image.Image = field(repr=False)
    boxes: torch.Tensor = field(repr=False)
    plan: torch.Tensor = field(repr=False)
    words_to_regions: torch.Tensor = field(repr=False)
    regions_to_words: torch.Tensor = field(repr=False)
    layer: int | None = None
    head: int | None = None

    def save(self, path: PathLike) -> None:
        """Write a picture (`.png`) or a page (`.html`) that needs no other file."""
        _check_format(path)
        content = self._repr_png_() if Path(path).suffix.lower() == ".png" else page_of(self).encode()
        with replacing(path, binary=True) as stream:
            stream.write(content)

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts" title="Words and regions" style="width: 100%; height: 720px; border: 0"'
        return f'<iframe {frame} srcdoc="{html.escape(page_of(self))}"></iframe>'

    def _repr_png_(self) -> bytes:
        draw_explanation(self).savefig(buffer := io.BytesIO(), format="png", dpi=100)
        return buffer.getvalue()


@torch.no_grad()
def explain(
    model: Model,
    image: Any,
    text: str,
    *,
    output: PathLike | None = None,
    regions: Any = None,
    boxes: Any = None,
    layer: int | None = None,
    head: int | None = None,
) -> Explanation:
    """The transport plan and the attention between a text's words and a photo's regions, for any task's checkpoint.

    Args:
        model: A checkpoint, an adapter, or the pair that `load_model` returns.
        image: A path, PIL image or array.
        output: A `.png` or `.html` file to write.
        regions: The photo's `Regions`, or a store that has it, in place of extracting them.
        boxes: Pixel boxes to describe instead of detected ones.
        layer, head: The attention to show first, counted from 1; by default the mean over all.
    """
    if output is not None:
        _check_format(output)
        require_other_file(output, [image])
    if not isinstance(text, str) or not text.strip():
        raise UserError("Give one sentence as the text.")
    if regions is not None and boxes is not None:
        raise UserError("Give `regions` or `boxes`, not both: the features of stored regions are already fixed.")
    photo, text = load_photo(image), unicodedata.normalize("NFC", text)
    network, processor = on_device(model, None)
    if not hasattr(network, "uniter"):
        raise UserError("Explaining needs a task's checkpoint. An export keeps neither states nor attention.")
    config = network.config
    for name, chosen, count in (("layer", layer, config.num_hidden_layers), ("head", head, config.num_attention_heads)):
        if chosen is not None and not 1 <= chosen <= count:
            raise UserError(f"The {name} must be between 1 and {count}, not {chosen}.")
    words, pieces = _words_of(text, processor.tokenizer, min(MOST_TOKENS, config.max_position_embeddings))
    found = processor.get_extractor()(photo, boxes) if regions is None else _stored_regions(regions, image)
    if len(found) > MOST_REGIONS:
        raise UserError(f"The photo has {len(found)} regions, and an explanation takes at most {MOST_REGIONS}.")

    encoder, was_training = network.uniter, network.uniter.training
    try:
        encoded = forward(encoder.eval(), {**processor(text=text, regions=found), "output_attentions": True})
    finally:
        encoder.train(was_training)
    plan = word_region_alignment(encoded.text_hidden_state, encoded.region_hidden_state).plan[0].cpu()
    attention, tokens = torch.cat(encoded.attentions).float().cpu(), pieces.shape[1]
    explanation = Explanation(
        words,
        [f"{n} {name}".strip() for n, name in enumerate(found.objects or [""] * len(found), 1)],
        photo,
        found.positions[:, :4] * torch.tensor(photo.size * 2),
        pieces @ plan,
        pieces / pieces.sum(1, keepdim=True) @ attention[..., :tokens, tokens:],
        attention[..., tokens:, :tokens] @ pieces.T,
        layer,
        head,
    )
    if output is not None:
        explanation.save(output)
    return explanation


def _check_format(path: PathLike) -> None:
    if Path(path).suffix.lower() not in FORMATS:
        raise UserError(f"The explanation {path} must end in .html or .png.")


def _words_of(text: str, tokenizer: Any, limit: int) -> tuple[list[str], torch.Tensor]:
    """The words as they were typed, and W,T with ones at each word's tokens."""
    encoded = tokenizer(text, verbose=False)
    if (count := len(encoded["input_ids"])) > limit:
        raise UserError(f"The text has {count} tokens, and an explanation takes at most {limit}. Shorten it.")
    owners = encoded.word_ids()
    if not (numbers := list(dict.fromkeys(owner for owner in owners if owner is not None))):
        raise UserError("The text has no words that the tokenizer keeps.")
    words = [text[slice(*encoded.word_to_chars(number))].strip() for number in numbers]
    return words, torch.tensor([[float(owner == number) for owner in owners] for number in numbers])


def _stored_regions(regions: Any, image: Any) -> Regions:
    """A store's key is the end of the photo's path."""
    if isinstance(regions, Regions):
        return regions
    store = open_regions(regions)
    if store is None or not isinstance(image, str | os.PathLike):
        raise UserError("With a store as `regions`, give the photo by its path.")
    parts = Path(os.path.abspath(image)).parts
    keys = [image_key("/".join(parts[start:])) for start in range(1, len(parts))]
    if (key := next((key for key in keys if key in store), None)) is None:
        raise UserError(f"{store.name} has no image '{keys[-1]}'. {missing_image_advice(keys[-1], store)}")
    return store[key]
