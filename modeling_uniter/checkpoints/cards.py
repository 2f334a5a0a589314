"""Model cards: written from a run or a conversion, and carried on to what is derived from a checkpoint."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCard, ModelCardData
from transformers.utils import cached_file

from ..model.configuration_uniter import UniterConfig
from ..processing.processing_uniter import UniterProcessor
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..tasks.registry import get_task
from .card_text import CARD, CITATION, MARK, code, describe_extractor, public_name, table, write_markdown
from .card_usage import usage_section
from .curves import CURVES
from .hub_files import ADAPTER_CONFIG, has_file, is_export, is_hub_name

logger = logging.getLogger(__name__)

PAPER = "[UNITER](https://arxiv.org/abs/1909.11740)"
OWN_LICENCE = (
    "The code beside the weights is under the MIT licence. The weights derive from the base model, the extractor and "
    "the training data, whose terms apply; their own licence is the one in this card's metadata."
)
LIMITS = """- It sees a photo only as the regions above, and takes no features from another extractor.
- It knows what its training data shows, with that data's gaps and biases. Check it on your own photos before you rely \
on it, and above all before it bears on people.
- Its scores are not calibrated probabilities."""


@dataclass
class Origin:
    """Where a checkpoint's weights come from. `facts` and `story` are Markdown, and the rest is plain."""

    story: str = ""
    facts: dict[str, str] = field(default_factory=dict)
    base_model: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    results: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # by data set
    licence: str = OWN_LICENCE


def write_card(folder: PathLike, origin: Origin, name: str, **metadata: Any) -> None:
    """The card of the checkpoint in `folder`, which is found under `name`. A README of the user's own is left alone."""
    folder = Path(folder)
    if _has_other_readme(folder):
        return
    config, processor = _describing(folder)
    task = get_task(config.task) if config.task else None
    facts = {
        "Task": code(config.task) if task else "None: the bare encoder",
        "Size": f"{config.num_hidden_layers} layers of width {config.hidden_size}",
        "Regions": describe_extractor(processor.extractor, config.region_feature_size),
    }
    if origin.base_model:
        facts["Base model"] = code(public_name(origin.base_model))
    rows = [(data, *pair) for data, figures in origin.results.items() for pair in figures.items()]
    sections = [
        MARK,
        f"# UNITER{f' for {code(config.task)}' if task else ''}",
        f"A {PAPER} model that {task.purpose if task else 'encodes a sentence with a photo'}. {origin.story}",
        table(["", ""], (facts | origin.facts).items()),
        usage_section(folder, name, config, processor.extractor is not None).strip(),
        _results_section(rows),
    ]
    if origin.settings:
        settings = table(["Setting", "Value"], ([code(key), code(value)] for key, value in origin.settings.items()))
        sections += ["## Training", settings, *[f"![The curves of the run]({CURVES})"] * (folder / CURVES).exists()]
    sections += ["## Limits", LIMITS, "## Licence", origin.licence, "## Citation", CITATION]

    kind = task.hub_task if task else None
    results = [
        EvalResult(kind or str(config.task), data, data, metric, round(value, 4)) for data, metric, value in rows
    ]
    defaults = {
        "model_name": public_name(name),
        "license": "unknown",
        "pipeline_tag": kind,
        "base_model": origin.base_model if origin.base_model and is_hub_name(origin.base_model) else None,
        "eval_results": results or None,
    }
    data: dict[str, Any] = defaults | {key: value for key, value in metadata.items() if value is not None}
    data["tags"] = ["uniter", "vision-language", *(metadata.get("tags") or [])]
    write_markdown(folder, ModelCardData(library_name=_library(folder), **data), "\n\n".join(sections))


def derive_card(
    source: PathLike, folder: Path, name: str, note: str = "", keeps_results: bool = True, **metadata: Any
) -> None:
    """The card of `source`, with a user's edits, made true of the files in `folder` under `name`."""
    if _has_other_readme(folder):
        return
    if not has_file(source, CARD):
        write_card(folder, Origin(f"How it was trained is not recorded. {note}"), name, **metadata)
        return
    try:
        card: Any = ModelCard(Path(cached_file(str(source), CARD)).read_text("utf-8-sig"))
    except Exception as error:  # YAML's, the codec's and the card's own
        raise UserError(f"{source}/{CARD} cannot be read as a model card ({error}). Correct or remove it.") from error
    config, processor = _describing(folder)
    text = card.text
    if MARK in text:
        text = _replace_section(text, "Use", usage_section(folder, name, config, processor.extractor is not None))
        if not (folder / CURVES).exists():
            text = re.sub(rf"!\[.*]\({CURVES}\)\n*", "", text)
        if not keeps_results:
            text, card.data.eval_results = _replace_section(text, "Results", _results_section([]) + "\n"), None
        text = text.replace("\n## Use\n", f"\n{note}\n\n## Use\n", 1) if note else text
        card.data.library_name = _library(folder)
        card.data.model_name = card.data.model_name and public_name(name)
    for key, value in metadata.items():
        if value is not None:
            card.data[key] = value
    write_markdown(folder, card.data, text)


def _has_other_readme(folder: Path) -> bool:
    if found := (folder / CARD).exists() and MARK not in (folder / CARD).read_text("utf-8", errors="replace"):
        logger.warning("%s is not a card of ours, so it stays, and no card is written.", folder / CARD)
    return found


def _describing(folder: Path) -> tuple[UniterConfig, UniterProcessor]:
    return UniterConfig.from_pretrained(folder), UniterProcessor.from_pretrained(folder, trust_remote_code=False)


def _library(folder: Path) -> str:
    return "onnx" if is_export(folder) else "peft" if (folder / ADAPTER_CONFIG).exists() else "transformers"


def _results_section(rows: Sequence[tuple[str, str, float]]) -> str:
    if not rows:
        return "## Results\n\nThese weights have no measured results. `uniter evaluate` scores them on your data."
    cells = ([code(data), code(metric), f"{value:.4g}"] for data, metric, value in rows)
    unit = "Measured on the run's validation data. Accuracies and recalls are in percent."
    return f"## Results\n\n{unit}\n\n{table(['Data', 'Metric', 'Value'], cells)}"


def _replace_section(text: str, title: str, section: str) -> str:
    return re.sub(rf"^## {title}\n.*?(?=^## |\Z)", lambda _: section + "\n", text, count=1, flags=re.M | re.S)
