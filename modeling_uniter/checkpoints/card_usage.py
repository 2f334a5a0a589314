"""The snippet in a model card. It runs as it stands, so it draws its own photo."""

import json
import os
import re
from importlib import metadata
from pathlib import Path

from jinja2 import Template

from ..model.configuration_uniter import UniterConfig
from ..runtime.files import read_json
from ..tasks.registry import get_task
from .card_text import code
from .hub_files import ADAPTER_CONFIG, PROCESSOR, is_export

TEMPLATES = Path(__file__).parent
REMOTE_CODE_NEEDS = ("transformers", "torch", "torchvision", "timm", "pillow")
_PACKAGE = __name__.partition(".")[0]


def usage_section(folder: Path, name: str) -> str:
    """For the files in `folder`, once they are found under `name`."""
    config = UniterConfig.from_pretrained(folder)
    task = get_task(config.task) if config.task else None
    plugin = {type(task).__module__.partition(".")[0]} - {_PACKAGE} if task else set()
    if is_export(folder):
        route, packages = "onnx", [*REMOTE_CODE_NEEDS, "onnxruntime"]
    elif plugin or (folder / ADAPTER_CONFIG).exists():
        route, packages = "package", [_PACKAGE, *plugin, "transformers", "torch", "peft"]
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


def requirements(*packages: str) -> str:
    """Each with the lower bound that this package sets for it, which for itself is its version."""
    stated = "\n".join([*(metadata.requires(_PACKAGE) or ()), f"{_PACKAGE}>={metadata.version(_PACKAGE)}"])
    bounds = dict(re.findall(r"^([\w.-]+)[^;\n]*?(>=[\w.]+)", stated.lower(), re.M))
    return ", ".join(code(package + bounds.get(package, "")) for package in packages)
