"""Model cards: written from a run or a conversion, and carried on to what is derived from a checkpoint."""

import math
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import yaml
from huggingface_hub import EvalResult, ModelCard, ModelCardData, try_to_load_from_cache

from ..model.configuration_uniter import UniterConfig
from ..runtime.errors import MISTAKES, refusals_as_mistakes
from ..runtime.files import PathLike, read_json
from ..runtime.identity import digest
from ..tasks.registry import get_task
from .card_parts import OPENING, Card, metadata_entry
from .card_text import code, describe_extractor, public_name, table
from .card_usage import TEMPLATES, naming_line, usage_section
from .curves import plot_curves
from .hub_files import ADAPTER_CONFIG, CARD, CURVES, PROCESSOR, find_file, is_export, is_hub_name

UNKNOWN, LICENCE_SECTION = "unknown", "## Licence"
KNOWN_LICENCES = {"sentence-transformers/all-MiniLM-L6-v2": "apache-2.0"}  # a text model's card is not downloaded
_OUR_TERMS = re.compile(r"## Licence\s+The code beside.*?MIT licence\.( The weights derive.*?metadata\.)?")
NO_RESULTS = "## Results\n\nThese weights have no measured results. `uniter evaluate` scores them on your data.\n"


@dataclass
class Origin:
    """Where a checkpoint's weights come from. `story`, `facts` and `licence` are Markdown, and the rest is plain."""

    story: str = ""
    facts: dict[str, str] = field(default_factory=dict)
    base_model: str | None = None
    settings: Mapping[str, object] = field(default_factory=dict)
    results: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # by data set
    log: Sequence[Mapping[str, float]] = ()  # Trainer's, for the curves
    licence: str = ""  # credits and terms, which the cards of its descendants repeat
    purpose: str | None = None  # where it differs from the task's


def write_card(
    checkpoint: PathLike, origin: Origin, name: str, into: PathLike | None = None, **metadata: str | list[str] | None
) -> None:
    """Write the card and curves of a saved checkpoint, to be found under `name`, beside it or `into` another draft."""
    checkpoint, folder = Path(checkpoint), Path(into or checkpoint)
    config = UniterConfig.from_pretrained(checkpoint)
    task = get_task(config.task) if config.task else None
    facts = {
        "Task": code(config.task) if task else "None: the bare encoder",
        "Size": f"{config.num_hidden_layers} layers of width {config.hidden_size}",
        "Regions": describe_extractor(read_json(checkpoint / PROCESSOR).get("extractor"), config.region_feature_size),
    }
    if origin.base_model:
        facts["Base model"] = code(public_name(origin.base_model))
    rows = [(data, metric, value) for data, figures in origin.results.items() for metric, value in figures.items()]
    kind = task.hub_task if task else None
    results = [
        EvalResult(kind or str(config.task), _dataset_type(data), data, metric, round(value, 4))
        for data, metric, value in rows
        if math.isfinite(value)
    ]
    licence, inherited = _terms_of(origin.base_model)
    data = ModelCardData(
        library_name=_library(checkpoint),
        license=licence,
        model_name=public_name(name),
        pipeline_tag=kind,
        base_model=origin.base_model,
        eval_results=results or None,
    )
    for key, given in metadata.items():
        data[key] = given or data.get(key)
    data.license, data.tags = licence_identifier(data["license"]), ["uniter", "vision-language", *data.get("tags", [])]
    data.base_model = data.base_model if is_hub_name(data.get("base_model", "")) else None
    card = ModelCard.from_template(
        data,
        str(TEMPLATES / "model_card.md"),
        task=task,
        purpose=origin.purpose or (task.purpose if task else "encodes a sentence with a photo"),
        terms=" ".join(filter(None, [origin.licence, inherited])),
        origin=origin,
        facts=table(["", ""], (facts | origin.facts).items()),
        usage=usage_section(checkpoint, name),
        results=table(["Data", "Metric", "Value"], ([code(row[0]), code(row[1]), f"{row[2]:.4g}"] for row in rows)),
        no_results=NO_RESULTS,
        settings=table(["Setting", "Value"], ([code(key), code(value)] for key, value in origin.settings.items())),
        has_curves=plot_curves(origin.log, folder),
    )
    Card.sealed(card.content).write(folder / CARD)


def derive_card(source: PathLike, folder: Path, name: str, note: str = "", keeps_results: bool = True) -> None:
    """Write the card and curves of `source`, with a user's edits, made true of the files in `folder` under `name`."""
    if not (path := find_file(source, CARD)):
        write_card(folder, Origin(f"How it was trained is not recorded. {note}"), name)
        return
    if curves := find_file(source, CURVES):
        shutil.copyfile(curves, folder / CURVES)
    if not (card := Card.read(path)).is_sealed:
        if card.parts.get("library_name:") == metadata_entry("library_name", "peft") and _library(folder) != "peft":
            card.parts |= dict.fromkeys(("library_name:", "base_model:", "tags:"), "")  # untrue once it is merged
            card.write(folder / CARD)
        else:
            shutil.copyfile(path, folder / CARD)
        return
    usage = usage_section(folder, name)
    if not card.renew("## Use", usage) and is_export(folder) and not is_export(source):
        card.parts["## Use of this export"] = usage.replace("## Use", "## Use of this export", 1)
    for key, part in card.parts.items():  # a snippet that was edited still names the folder
        card.parts[key] = re.sub(r'checkpoint = ".*"  # this folder', lambda _: naming_line(name), part)
    if not keeps_results:
        card.parts.pop("model-index:", None)
        if not card.renew("## Results", NO_RESULTS):
            note += " Any results below were measured before that."
    if note and not card.renew(OPENING, opening := f"{card.parts[OPENING].rstrip()}\n\n{note}\n"):
        card.parts[OPENING] = opening
    card.renew("library_name:", metadata_entry("library_name", _library(folder)))
    card.renew("model_name:", metadata_entry("model_name", public_name(name)))
    if card.parts.get("base_model:") == metadata_entry("base_model", name):  # it takes its base's place
        del card.parts["base_model:"]
    if "model-index:" in card.own_fingerprints():
        with refusals_as_mistakes(f"The `model-index` of {path}", (ValueError, yaml.YAMLError)):
            results = ModelCardData(**yaml.safe_load(card.parts["model-index:"])).eval_results or []
        for result in results:
            result.dataset_type = _dataset_type(result.dataset_type)
        card.renew("model-index:", ModelCardData(model_name=public_name(name), eval_results=results).to_yaml() + "\n")
    card.write(folder / CARD)


def _terms_of(base: str | None) -> tuple[str, str]:
    """The licence of a base model, which Trainer too passes on, and the credits that we wrote in its card."""
    path = base and (try_to_load_from_cache(base, CARD) if is_hub_name(base) else find_file(base, CARD))
    if isinstance(path, str | Path) and path:
        with suppress(*MISTAKES, yaml.YAMLError):
            card = Card.read(Path(path))
            licence = (yaml.safe_load(card.parts.get("license:", "")) or {}).get("license")
            own = card.parts[LICENCE_SECTION] if LICENCE_SECTION in card.own_fingerprints() else ""
            is_whole = isinstance(licence, str) and licence != "other"  # which needs a name and a link
            return str(licence) if is_whole else UNKNOWN, _OUR_TERMS.sub("", own).strip()
    return KNOWN_LICENCES.get(str(base), UNKNOWN), ""


def licence_identifier(name: str) -> str:
    """`Apache 2.0` as `apache-2.0`. The Hub checks it against its list."""
    return "-".join(name.lower().split())


def _dataset_type(name: str) -> str:
    """The Hub takes only what looks like one of its names. The digest keeps two data sets apart."""
    if re.fullmatch(r"([\w-]+/)?[\w.-]+", name, re.ASCII):
        return name
    return "-".join([*re.findall(r"[\w.]+", name, re.ASCII), digest(name)[:6]])


def _library(folder: Path) -> str:
    return "onnx" if is_export(folder) else "peft" if (folder / ADAPTER_CONFIG).exists() else "transformers"
