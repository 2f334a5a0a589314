"""`uniter explain` as a function: which regions go with which words, as figures, a page or a picture."""

import base64
import html
import io
import json
import logging
import math
import os
import textwrap
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.nn import functional
from transformers import PreTrainedTokenizerBase

from ..model.binding import Binding
from ..model.grounding import Grounding
from ..model.packing import PhotoInputs, TextInputs
from ..model.reading import THINGS
from ..model.shared_space import COSINE_SCALE
from ..model.transport import word_region_alignment
from ..processing.extractor_base import Device
from ..processing.photo import Size, read_photo
from ..processing.processing_uniter import UniterProcessor, cut_text
from ..processing.regions import Regions
from ..runtime.errors import UserError
from ..runtime.files import OwnedFile, PathLike
from ..tasks.running import Inputs, forward, on_device
from .answering import Answering
from .opening import Model, RegionsLike, open_as_trained
from .pages import COLOURS, data_url

if TYPE_CHECKING:  # Matplotlib takes a second to import, and only the picture needs it
    from matplotlib.axes import Axes
    from matplotlib.figure import SubFigure

logger = logging.getLogger(__name__)

LARGEST_PHOTO = (1024, 1024)
MOST_TOKENS, MOST_REGIONS = 128, 256
NEARLY_BEST = 0.6  # of a word's best region
NAMED = 0.3  # below this, a word is not shown as naming a region
SEEN_COSINE = 0.07  # of captions' nouns, four in five reach it in their own photo, and one in eight in another
FORMATS = (".html", ".htm", ".png")
TEMPLATE = (resources.files(__package__) / "explanation.html").read_text("utf-8")


@dataclass(eq=False)
class Explanation:
    """How the W words of a text and the K regions of a photo bear on each other. A notebook shows it as a page.

    `[CLS]` and `[SEP]` take part in the computation, but are not among the words.

    Args:
        words: As they were typed.
        region_names: Each region's number, and its object where the extractor names one.
        photo: Upright, and reduced if it is a very large JPEG.
        size: Its (width, height) before any reduction.
        boxes: K,4 as x1, y1, x2, y2 in the pixels of that size.
        plan: W,K: the mass that optimal transport moves between the last layer's states.
        words_to_regions: Attention, as layers,heads,W,K.
        regions_to_words: Attention, as layers,heads,K,W.
        layer: The layer whose attention is shown first, counted from 1. None is the mean over all.
        head: The same for a head.
        naming: W,K for the starter and its descendants: how surely each word names what is in each region.
    """

    words: list[str]
    region_names: list[str]
    photo: Image.Image = field(repr=False)
    size: Size
    boxes: torch.Tensor = field(repr=False)
    plan: torch.Tensor = field(repr=False)
    words_to_regions: torch.Tensor = field(repr=False)
    regions_to_words: torch.Tensor = field(repr=False)
    layer: int | None = None
    head: int | None = None
    naming: torch.Tensor | None = field(default=None, repr=False)

    def best_regions(self) -> list[int]:
        """For each word, the region that it names or else the one that takes most of its plan."""
        return (self.plan + self._named()).argmax(1).tolist()

    def _named(self) -> torch.Tensor:
        """`naming` where it is sure enough to be shown, and otherwise 0."""
        return 0 * self.plan if self.naming is None else _leading(self.naming) * (self.naming > NAMED)

    def save(self, path: PathLike) -> None:
        """Write a picture or a page that needs no other file.

        Args:
            path: It ends in `.png` or `.html`.
        """
        with _output(path).draft() as draft:
            draft.write_bytes(self._repr_png_() if draft.suffix.lower() == ".png" else self.page().encode())

    def page(self) -> str:
        """The page that `save` writes. Users' text reaches it only as JSON, which its script sets as text."""
        data = {
            "words": self.words,
            "regions": self.region_names,
            "boxes": (self.boxes / torch.tensor(self.size * 2)).tolist(),
            "photo": data_url(self.photo, LARGEST_PHOTO),
            "aspect": self.size[0] / self.size[1],
            "layers": self.words_to_regions.shape[0],
            "heads": self.words_to_regions.shape[1],
            "layer": self.layer or 0,
            "head": self.head or 0,
            "plan": _packed(self.plan),
            "naming": None if self.naming is None else _packed(self._named()),
            "wordsToRegions": _packed(self.words_to_regions),
            "regionsToWords": _packed(self.regions_to_words),
        }
        return TEMPLATE.replace("EXPLANATION", json.dumps(data).replace("<", "\\u003c"))

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts" title="Words and regions" style="width: 100%; height: 720px; border: 0"'
        return f'<iframe {frame} srcdoc="{html.escape(self.page())}"></iframe>'

    def _repr_png_(self) -> bytes:
        return _Picture(self).png()


@torch.no_grad()
def explain(
    model: Model,
    image: object,
    text: str,
    *,
    output: PathLike | None = None,
    regions: Regions | RegionsLike = None,
    boxes: object = None,
    layer: int | None = None,
    head: int | None = None,
    device: Device = None,
    runtime: str | None = None,
) -> Explanation:
    """The transport plan and the attention between a text's words and a photo's regions, for any task's checkpoint.

    Args:
        model: A checkpoint, an adapter, or the pair that `load_model` returns.
        image: A path, PIL image or array.
        text: One sentence.
        output: A `.png` or `.html` file to write.
        regions: The photo's `Regions`, or a store that has it, in place of extracting them.
        boxes: Pixel boxes to describe instead of detected ones.
        layer: The layer whose attention to show first, counted from 1; by default the mean over all.
        head: The same for a head.
        device, runtime: As for `evaluate_model`.
    """
    if output is not None:
        _output(output, [image])
    if not isinstance(text, str) or not text.strip():
        raise UserError("Give one sentence as the text.")
    photo, text = read_photo(image), unicodedata.normalize("NFC", cut_text(text))
    answering = Answering(model, None, device, runtime)
    network, processor = answering.pair
    if not isinstance(encoder := getattr(network, "uniter", None), torch.nn.Module):
        raise UserError("Explaining needs a task's checkpoint. An export keeps neither states nor attention.")
    config = network.config
    for name, chosen, count in (("layer", layer, config.num_hidden_layers), ("head", head, config.num_attention_heads)):
        if chosen is not None and not 1 <= chosen <= count:
            raise UserError(f"The {name} must be between 1 and {count}, not {chosen}.")
    limit = min(MOST_TOKENS, config.max_position_embeddings)
    words, pieces, ids = typed_words(text, processor.tokenizer, limit + 1)
    if ids.shape[1] > limit:
        raise UserError(f"The text is too long to explain: it may have {limit} words or pieces of words. Shorten it.")
    if not words:
        raise UserError("The text has no words that the model can read.")
    answering.fed.require_extra_regions(given=isinstance(regions, Regions))
    if regions is None or isinstance(regions, Regions):
        found = answering.regions(image if regions is None else regions, "the photo", boxes)
    elif isinstance(image, str | os.PathLike):
        found = answering.regions(os.path.abspath(image), "the photo", boxes, open_as_trained(regions, answering.fed))
    else:
        raise UserError("With a store as `regions`, give the photo by its path.")
    if len(found) > MOST_REGIONS:
        raise UserError(f"The photo has {len(found)} regions, and an explanation takes at most {MOST_REGIONS}.")

    was_training = encoder.training
    inputs = processor(text=text, regions=found)
    try:
        encoded = forward(encoder.eval(), {**inputs, "output_attentions": True})
    finally:
        encoder.train(was_training)
    plan = word_region_alignment(encoded.text_hidden_state, encoded.region_hidden_state).plan[0].cpu()
    attention, tokens = torch.cat(encoded.attentions).float().cpu(), pieces.shape[1]
    explanation = Explanation(
        words,
        [f"{n} {name}".strip() for n, name in enumerate(found.objects or [""] * len(found), 1)],
        photo.image,
        photo.size,
        found.positions[:, :4] * torch.tensor(photo.size * 2),
        pieces @ plan,
        pieces / pieces.sum(1, keepdim=True) @ attention[..., :tokens, tokens:],
        attention[..., tokens:, :tokens] @ pieces.T,
        layer,
        head,
    )
    if config.is_aligned and found.class_probs is not None:
        explanation.naming = word_regions(encoder, processor, inputs, pieces)
    if output is not None:
        explanation.save(output)
    return explanation


def _output(path: PathLike, inputs: object = ()) -> OwnedFile:
    file = OwnedFile(path, "explain", inputs)
    if Path(path).suffix.lower() not in FORMATS:
        raise UserError(f"The explanation {path} must end in .html or .png.")
    return file


def _packed(values: torch.Tensor) -> str:
    return base64.b64encode(values.numpy().astype("<f4").tobytes()).decode()


def _leading(links: torch.Tensor) -> torch.Tensor:
    return links * (links >= NEARLY_BEST * links.amax(1, keepdim=True))


# Words as they were typed, and what they name


class Words(NamedTuple):
    typed: list[str]
    pieces: torch.Tensor  # W,T with ones at each word's tokens
    ids: torch.Tensor  # 1,T


def typed_words(text: str, tokenizer: PreTrainedTokenizerBase, most_tokens: int) -> Words:
    encoded = tokenizer(text, truncation=True, max_length=most_tokens)
    owners = encoded.word_ids()
    numbers = list(dict.fromkeys(owner for owner in owners if owner is not None))
    pieces = torch.tensor([[float(owner == number) for owner in owners] for number in numbers]).view(-1, len(owners))
    typed = [text[slice(*encoded.word_to_chars(number))].strip() for number in numbers]
    return Words(typed, pieces, torch.tensor([encoded["input_ids"]]))


@torch.no_grad()
def word_regions(encoder: Any, processor: UniterProcessor, inputs: Inputs, pieces: torch.Tensor) -> torch.Tensor:
    """W,K for a descendant of the starter and one pair: how surely each region is what each word names."""
    text, photo = TextInputs.of(inputs := on_device(encoder, inputs)), PhotoInputs.of(inputs)
    if encoder.config.is_grounded:
        tokens = _noun_tokens(encoder, ids := inputs["input_ids"])
        nouns = [processor.tokenizer.decode(ids[0, its > 0]) for its in tokens]
        named = tokens.T @ _members(encoder, processor, nouns or [""], photo)[: len(nouns)]
    else:
        names = Binding.on(encoder).names(encoder.get_input_embeddings()(text.input_ids), text.real())
        named = (names @ Binding.on(encoder).scene(text, photo).classes.mT)[0]
    return (pieces[..., None] * named.float().cpu()).amax(1)


def _noun_tokens(encoder: Any, ids: torch.Tensor) -> torch.Tensor:
    """M,T with ones at each noun. The model reads only the first few, so the rest of the text is read again."""
    tokens = Grounding.on(encoder).read(TextInputs(ids), encoder).tokens[0]
    if len(tokens := tokens[tokens.any(1)]) < THINGS:
        return tokens
    end = int(tokens[-1].nonzero().max()) + 1
    rest = _noun_tokens(encoder, torch.cat([ids[:, :1], ids[:, end:]], 1))
    return torch.cat([tokens, functional.pad(rest[:, 1:], (end, 0))])


def _members(encoder: Any, processor: UniterProcessor, nouns: list[str], photo: PhotoInputs) -> torch.Tensor:
    """M,K. Each noun is read alone: within "a dog or a cat", both stand for either."""
    grounding, vectors = Grounding.on(encoder), processor.text_features([f"a photo of {noun}" for noun in nouns])
    alone = {**processor.tokenizer(nouns, padding=True, return_tensors="pt"), "text_features": vectors}
    claims = grounding.read(TextInputs.of(on_device(encoder, alone)), encoder)
    found = grounding.find(claims, photo.map(lambda its: its.expand(len(nouns), *its.shape[1:])))
    members = (found.members * claims.is_thing[..., None]).amax(1)
    # A beach or a dress is none of the detector's classes. It gets the region that looks most like it.
    cosines = claims.sentence @ found.scene.looks[0].T
    is_likest = cosines >= cosines.amax(1, keepdim=True).clamp(min=SEEN_COSINE)
    is_missed = (claims.exact.amax(1) < 0.5) & (members.amax(1) < NAMED)
    return torch.where(is_missed[:, None], is_likest * (COSINE_SCALE * (cosines - SEEN_COSINE)).sigmoid(), members)


@torch.no_grad()
def word_classes(encoder: Any, ids: torch.Tensor, pieces: torch.Tensor) -> torch.Tensor:
    """W,C for a descendant of the starter: how surely each word names each of the detector's classes."""
    ids = ids.to(encoder.device)
    names = Binding.on(encoder).names(encoder.get_input_embeddings()(ids), torch.ones_like(ids, dtype=torch.bool))
    return (pieces[..., None] * names.float().cpu()).amax(1)


# The picture

WIDTH, MAIN_WIDTH, COLUMNS, PIXELS = 13.0, 8.5, 3, (900, 900)
MOST_PANELS, MOST_LISTED, LONGEST_LABEL = 6, 24, 18
DIMMEST, TAG = 0.25, 0.045  # a tag's side, as a share of the photo's longer side
POINTER = "Words that the picture's font cannot draw are numbered. The page (--output FILE.html) shows them all."


class _Picture:
    """The numbered regions with their words, some words' regions lit, and the matrices."""

    def __init__(self, found: Explanation) -> None:
        self.found, layer, head, image = found, found.layer, found.head, found.photo.copy()
        self.words, self.names = _labels(found.words, "word "), _labels(found.region_names, "")
        image.thumbnail(PIXELS)
        self.pixels, self.size = np.asarray(image) / 255, image.size
        self.boxes = (found.boxes * torch.tensor(image.size * 2) / torch.tensor(found.size * 2)).tolist()

        chosen = tuple(slice(None) if number is None else slice(number - 1, number) for number in (layer, head))
        scope = f"{f'layer {layer}' if layer else 'all layers'}, {f'head {head}' if head else 'all heads'}"
        self.matrices = {  # each is W,K
            "Transport plan": found.plan,
            f"Attention from words to regions\n{scope}": found.words_to_regions[chosen].mean((0, 1)),
            f"Attention from regions to words\n{scope}": found.regions_to_words[chosen].mean((0, 1)).T,
        }
        self.title, links = list(self.matrices.items())[bool(layer or head)]
        if found._named().any() and not (layer or head):
            self.title, links = "What the words name", found._named()
        self.links = _leading(links)  # 0 where a word does not go with a region

    def png(self) -> bytes:
        from matplotlib.figure import Figure

        links = self.links
        lit = sorted(_strongest(links.amax(1), min(MOST_PANELS, int(links.any(1).sum()))))
        listed = sorted(_strongest(links.amax(0), MOST_LISTED))
        tallness, rows = min(self.found.size[1] / self.found.size[0], 1.0), max(math.ceil(len(lit) / COLUMNS), 1)
        main = max(MAIN_WIDTH * tallness, 0.3 * len(listed)) + 0.5
        heights = [main, rows * (WIDTH / COLUMNS * tallness + 0.4), 0.24 * len(self.words) + 2.4]
        figure = Figure((WIDTH, sum(heights)), layout="constrained")
        top, middle, bottom = figure.subfigures(3, height_ratios=heights, squeeze=False).flat
        if not all(map(_can_draw, self.found.words)):
            bottom.suptitle(POINTER)
            logger.warning(POINTER)
        whole, legend = top.subplots(1, 2, width_ratios=[MAIN_WIDTH, WIDTH - MAIN_WIDTH])
        top.suptitle(self.title.replace("\n", ": "), fontsize=16)
        self._draw_photo(whole, self.pixels, listed, TAG)
        self._list_regions(legend, listed)
        panels = middle.subplots(rows, COLUMNS, squeeze=False).ravel()
        for panel in panels:
            panel.set_axis_off()
        for panel, word in zip(panels, lit, strict=False):
            regions = _strongest(links[word], min(int(links[word].count_nonzero()), MOST_LISTED))
            self._draw_photo(panel, self._lit(links[word]), regions, 2 * TAG)
            panel.set_title(self.words[word], fontsize=15, parse_math=False)
        self._draw_matrices(bottom)
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=100)
        return buffer.getvalue()

    def _draw_photo(self, panel: "Axes", pixels: np.ndarray, regions: list[int], tag_side: float) -> None:
        """A region that no word goes with is dashed."""
        from matplotlib import patches, patheffects

        panel.imshow(pixels, extent=(0, self.size[0], self.size[1], 0))
        panel.set_axis_off()
        edging, tags = [patheffects.withStroke(linewidth=4.5, foreground="black")], list[tuple[float, float]]()
        for region in regions:
            (x1, y1, x2, y2), colour = self.boxes[region], COLOURS[region % len(COLOURS)]
            is_linked = self.links[:, region].any()
            style = {"linewidth": 2.5, "path_effects": edging} if is_linked else {"linestyle": (0, (4, 3))}
            panel.add_patch(patches.Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, edgecolor=colour, **style))
            tags.append(self._tag_place(region, tags, tag_side * max(self.size)))
            _tag(panel, *tags[-1], region)

    def _tag_place(self, region: int, taken: list[tuple[float, float]], side: float) -> tuple[float, float]:
        """The first corner, or middle of an edge, that is clear of the other tags."""
        x1, y1, x2, y2 = self.boxes[region]
        spots = np.array([(x, y) for y in (y1, y2, (y1 + y2) / 2) for x in (x1, x2, (x1 + x2) / 2)])
        spots = spots.clip(side / 2, np.array(self.size) - side / 2)
        room = np.abs(spots[:, None] - np.array([(-side, -side), *taken])).max(2).min(1)
        return tuple(spots[room.clip(max=side).argmax()])

    def _lit(self, weights: torch.Tensor) -> np.ndarray:
        light = np.zeros(self.pixels.shape[:2])
        for (x1, y1, x2, y2), weight in zip(self.boxes, (weights / weights.max()).tolist(), strict=True):
            inside = light[max(int(y1), 0) : math.ceil(y2), max(int(x1), 0) : math.ceil(x2)]
            np.maximum(inside, weight, out=inside)
        return self.pixels * (DIMMEST + (1 - DIMMEST) * light[..., None])

    def _list_regions(self, panel: "Axes", regions: list[int]) -> None:
        panel.set(xlim=(0, 1), ylim=(max(len(regions), 12) - 0.4, -0.6))
        panel.set_axis_off()
        text: dict[str, Any] = {"fontsize": 13, "va": "center", "parse_math": False}
        for line, region in enumerate(regions):
            its_words = " ".join(word for word, link in zip(self.words, self.links[:, region], strict=True) if link)
            _tag(panel, 0.05, line, region)
            panel.text(0.12, line, self.names[region].partition(" ")[2], **text)
            panel.text(0.5, line, textwrap.shorten(its_words, 20, placeholder="…"), weight="bold", **text)

    def _draw_matrices(self, part: "SubFigure") -> None:
        names, step = self.names, math.ceil(len(self.names) / 20)
        turn = 90 if any(" " in name for name in names) or len(names) > 12 else 0
        for panel, (title, matrix) in zip(part.subplots(1, 3), self.matrices.items(), strict=True):
            part.colorbar(panel.imshow(matrix.numpy(), aspect="auto", cmap="Oranges", vmin=0), pad=0.02)
            panel.set_title(title, fontsize=12)
            panel.set_yticks(range(len(self.words)), self.words, parse_math=False)
            panel.set_xticks(range(0, len(names), step), names[::step], parse_math=False, rotation=turn)


def _strongest(values: torch.Tensor, count: int) -> list[int]:
    return values.argsort(descending=True, stable=True)[:count].tolist()


def _tag(panel: "Axes", x: float, y: float, region: int) -> None:
    backing = {"facecolor": COLOURS[region % len(COLOURS)], "edgecolor": "black", "boxstyle": "round,pad=0.2"}
    panel.text(x, y, str(region + 1), fontsize=12, weight="bold", ha="center", va="center", bbox=backing, zorder=5)


def _labels(texts: Sequence[str], numbered: str) -> list[str]:
    drawn = (text if _can_draw(text) else f"{numbered}{number}" for number, text in enumerate(texts, 1))
    return [label if len(label) <= LONGEST_LABEL else label[: LONGEST_LABEL - 1] + "…" for label in drawn]


def _can_draw(text: str) -> bool:
    """Matplotlib draws a box for a letter that its font lacks, and may reverse scripts that run right to left."""
    from matplotlib import font_manager

    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    return all(font.get_char_index(ord(c)) and unicodedata.bidirectional(c) not in ("R", "AL") for c in text)
