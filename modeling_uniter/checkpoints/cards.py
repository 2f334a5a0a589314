"""Model cards: written from a run or a conversion, and carried on, with a user's edits, to what derives from it."""

import json
import math
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path, PurePath
from typing import Self

import yaml
from huggingface_hub import CardData, EvalResult, ModelCard, ModelCardData, try_to_load_from_cache
from jinja2 import Template

from ..model.configuration_uniter import UniterConfig
from ..runtime.errors import MISTAKES, refusals_as_mistakes
from ..runtime.files import PathLike, digest, read_json
from ..tasks.registry import get_task
from .hub_files import ADAPTER_CONFIG, CARD, CURVES, PROCESSOR, find_file, is_export, is_hub_name

OPENING = "#"  # the text before the first section
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$\n?", re.S | re.M)
_SEAL = re.compile(r"<!-- Written by modeling_uniter, which (.*?) -->\n*")
_SEAL_TEXT = "<!-- Written by modeling_uniter, which renews only the parts that nobody has edited: {} -->\n\n"
# The seal of format 1 has no digests, so the parts that go stale are known by their shape.
_FORMAT_1_PART = re.compile(
    r"(model-index|model_name|library_name|pipeline_tag|base_model):(?s:.*)"
    r"|(## (Use|Results|Training)|# UNITER( for `.*`)?|# Region features for UNITER)\n+"
    r"((It needs|It runs|Measured on|These weights|A \[UNITER]|[\d,]+ photos with|A row holds|little-endian"
    r"|The `uniter` commands|\| |!\[The curves).*\n+|(?>```python\n(?s:.*?)```\n*))*"
)

TEMPLATES = Path(__file__).parent
REMOTE_CODE_NEEDS = ("transformers", "torch", "torchvision", "timm", "pillow")
PACKAGE = "modeling_uniter"
COLUMNS = 3  # of curves
UNKNOWN, LICENCE_SECTION = "unknown", "## Licence"
KNOWN_LICENCES = {"sentence-transformers/all-MiniLM-L6-v2": "apache-2.0"}  # a text model's card is not downloaded
_OUR_TERMS = re.compile(r"## Licence\s+The code beside.*?MIT licence\.( The weights derive.*?metadata\.)?")
NO_RESULTS = "## Results\n\nThese weights have no measured results. `uniter evaluate` scores them on your data.\n"


def code(value: object) -> str:
    text = " ".join(str(value).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"


def public_name(name: PathLike) -> str:
    """A Hub name as it is, and of a path only the end: the rest would tell of the user's machine."""
    is_path = os.path.isabs(name) or os.path.exists(name) or str(name).count("/") > 1
    return PurePath(os.path.abspath(name)).name if is_path else str(name)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Empty if there are no rows."""
    lines = [header, ["---"] * len(header), *([cell.replace("|", "\\|") for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) if lines[2:] else ""


def describe_extractor(settings: Mapping[str, object] | None, width: int) -> str:
    if settings is None:
        return f"Features of width {width}, from an extractor that is not recorded"
    details = [
        code(f"{name}={public_name(value) if isinstance(value, str) and os.path.isabs(value) else value}")
        for name, value in settings.items()
        if name != "name" and value is not None
    ]
    return f"The {code(settings['name'])} extractor: {', '.join(details)}"


class Card:
    """`parts` holds the text of each under its first words, such as `license:` or `## Use`."""

    def __init__(self, text: str) -> None:
        front = _FRONT_MATTER.match(text)
        body = text[front.end() :] if front else text
        seal = _SEAL.search(body)
        self.is_sealed, self.parts = seal is not None, dict[str, str]()
        for entry in filter(None, re.split(r"^(?=[\w-]+:)", front[1] if front else "", flags=re.M)):
            self._add(entry.partition(":")[0].lstrip(OPENING) + ":", entry)
        opening, *sections = re.split(r"^(?=## )", _SEAL.sub("", body).lstrip("\n"), flags=re.M)
        self._add(OPENING, opening)
        for section in sections:
            self._add(section.partition("\n")[0].strip(), section)
        self.unedited = set(re.findall(r"\b[0-9a-f]{8}\b", seal[1])) if seal else set()
        if seal and not self.unedited:
            self.unedited = {fingerprint(part) for part in self.parts.values() if _FORMAT_1_PART.fullmatch(part)}

    @classmethod
    def read(cls, path: Path) -> Self:
        with refusals_as_mistakes(f"{path} must be saved as UTF-8"):
            return cls(path.read_text("utf-8-sig"))

    def text(self) -> str:
        front = "".join(part for key, part in self.parts.items() if not key.startswith(OPENING))
        sections = [part for key, part in self.parts.items() if key.startswith(OPENING) and part]
        seal = _SEAL_TEXT.format(" ".join(self.own_fingerprints().values())) * self.is_sealed
        body = "".join(part if part.endswith("\n\n") else f"{part.rstrip()}\n\n" for part in sections)
        return (f"---\n{front}---\n\n" * bool(front) + seal + body).rstrip() + "\n"

    def write(self, path: Path) -> None:
        path.write_bytes(self.text().encode())

    def fingerprints(self) -> dict[str, str]:
        return {key: fingerprint(part) for key, part in self.parts.items() if part.strip()}

    def own_fingerprints(self) -> dict[str, str]:
        return {key: found for key, found in self.fingerprints().items() if found in self.unedited}

    def renew(self, key: str, text: str) -> bool:
        """Replace a part if it is there and still ours, and say whether it was."""
        if is_ours := key in self.own_fingerprints():
            self.parts[key] = text
            self.unedited.add(fingerprint(text))
        return is_ours

    def merge(self, newer: Self, last_written: Mapping[str, str]) -> Collection[str]:
        """Take the parts of `newer`, but for those edited here since `last_written`. Returns those edited in both."""
        here, there = self.fingerprints(), newer.fingerprints()
        edited = [key for key in here | there if here.get(key) != last_written.get(key)]
        self.parts = {key: (self if key in edited else newer).parts.get(key, "") for key in self.parts | newer.parts}
        self.is_sealed, self.unedited = newer.is_sealed, newer.unedited
        return [key for key in edited if there.get(key) not in (here.get(key), last_written.get(key))]

    def _add(self, key: str, part: str) -> None:
        while key in self.parts:
            key += " again"
        self.parts[key] = part


def write_sealed(text: str, folder: Path) -> None:
    """A card that is all ours."""
    card = Card(text)
    card.is_sealed, card.unedited = True, set(card.fingerprints().values())
    card.write(folder / CARD)


def metadata_entry(name: str, value: object) -> str:
    return CardData(**{name: value}).to_yaml() + "\n"  # type: ignore[arg-type]


def fingerprint(part: str) -> str:
    """Editors change line ends and indentation unasked."""
    return digest("".join(part.split()))[:8]


def usage_section(folder: Path, name: str) -> str:
    """For the files in `folder`, once they are found under `name`."""
    config = UniterConfig.from_pretrained(folder)
    task = get_task(config.task) if config.task else None
    plugin = {type(task).__module__.partition(".")[0]} - {PACKAGE} if task else set()
    if is_export(folder):
        route, packages = "onnx", [*REMOTE_CODE_NEEDS, "onnxruntime"]
    elif plugin or (folder / ADAPTER_CONFIG).exists():
        route, packages = "package", [PACKAGE, *plugin, "transformers", "torch", "peft"]
    else:
        route, packages = "auto", [*REMOTE_CODE_NEEDS]
    section = Template((TEMPLATES / "usage.md").read_text("utf-8")).render(
        route=route,
        packages=requirements(*packages),
        naming=naming_line(name),
        task=task,
        auto_class=task.model_class._auto_class if task else "AutoModel",
        is_paired=task and any(column.name == "images" for column in task.columns),
        reads_photos=read_json(folder / PROCESSOR).get("extractor") is not None,
        feature_size=config.region_feature_size,
    )
    return f"{section}\n"


def naming_line(name: str) -> str:
    return f"checkpoint = {json.dumps(name, ensure_ascii=False)}{'  # this folder' * os.path.isabs(name)}"


def lower_bounds() -> dict[str, str]:
    """The oldest version that this package allows of each that it needs, and its own."""
    stated = "\n".join(metadata.requires(PACKAGE) or ()).lower()
    return dict(re.findall(r"^([\w.-]+)[^;\n]*?>=([\w.]+)", stated, re.M)) | {PACKAGE: metadata.version(PACKAGE)}


def requirements(*packages: str) -> str:
    bounds = lower_bounds()
    return ", ".join(code(f"{name}>={bounds[name]}" if name in bounds else name) for name in packages)


def plot_curves(log: Sequence[Mapping[str, float]], folder: Path) -> bool:
    """False if the log has nothing to plot."""
    series: dict[str, dict[float, float]] = defaultdict(dict)
    for entry in log:
        for name, value in entry.items():
            if name.startswith("eval_") or (name.endswith("loss") and name != "train_loss"):
                series[name][entry["step"]] = value
    if any(name.endswith("_loss") and not name.startswith("eval_") for name in series):
        del series["loss"]  # a mean over objectives of different scales
    panels = [name for name in series if not name.startswith("eval_")]
    panels += [name for name in series if name.removeprefix("eval_") not in panels and len(series[name]) > 1]
    if not panels:
        return False
    from matplotlib.figure import Figure

    rows, columns = math.ceil(len(panels) / COLUMNS), min(len(panels), COLUMNS)
    width, height = 3.6 * columns, 2.7 * rows
    figure = Figure((width, height))
    margins = {"left": 0.65 / width, "right": 1 - 0.15 / width, "bottom": 0.5 / height, "top": 1 - 0.35 / height}
    figure.subplots_adjust(**margins, wspace=0.25, hspace=0.45)
    for place, name in enumerate(panels, 1):
        panel, title = figure.add_subplot(rows, columns, place), name.removeprefix("eval_")
        for key, label, style in ((title, "training", ".-C0"), (f"eval_{title}", "validation", "o-C1")):
            if key in series:
                panel.plot(list(series[key]), list(series[key].values()), style, label=label, markersize=4)
        panel.set_title(title, parse_math=False)
        panel.set_xlabel("update")
        panel.locator_params(nbins=5)
        panel.legend(loc="best", frameon=False)
    figure.savefig(folder / CURVES, dpi=100)
    return True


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
    write_sealed(card.content, folder)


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
