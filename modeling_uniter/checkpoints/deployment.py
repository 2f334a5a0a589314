"""The files with which the Hub runs a checkpoint: as an Inference Endpoint, or as a Space.

They bring a copy of this package. A requirement by name would install whatever an index holds under that name.
"""

import re
import zipfile
from importlib import metadata
from pathlib import Path

from huggingface_hub import SpaceCardData
from jinja2 import Template

from .card_parts import Card
from .card_usage import TEMPLATES
from .hub_files import CARD, is_export

NAME, PACKAGE, MODEL = "modeling_uniter", "modeling_uniter.zip", "model"
ENDINGS = (".py", ".yaml", ".json", ".html", ".css", ".js", ".md", ".jinja")


def write_endpoint(folder: Path) -> None:
    _write(folder, "handler.py", ["onnx"] * is_export(folder), ENDINGS, is_space=False)


def write_space(folder: Path, title: str) -> None:
    """It serves the checkpoint in its subfolder `model` or, without one, the starter."""
    has_model = (folder / MODEL).exists()
    extras = ["serve", *["onnx"] * (has_model and is_export(folder / MODEL))]
    endings, source = (ENDINGS, f'HERE / "{MODEL}"') if has_model else ((*ENDINGS, ".npz"), "[]")
    _write(folder, "app.py", extras, endings, is_space=True, source=source)
    data = SpaceCardData(
        title=title, sdk="gradio", sdk_version=_gradio(), app_file="app.py", python_version="3.11", tags=["uniter"]
    )
    text = "# UNITER\n\nA page for trying a [UNITER](https://arxiv.org/abs/1909.11740) model on your own photos.\n"
    Card.sealed(f"---\n{data.to_yaml()}\n---\n\n{text}").write(folder / CARD)


def _gradio() -> str:
    """A Space installs this very version beside the requirements, so it is the lowest that they allow."""
    lowest = re.findall(r"^gradio.*>=([\d.]+)", "\n".join(_requirements(["serve"])), re.M)[0]
    return lowest + ".0" * (2 - lowest.count("."))


def _write(folder: Path, script: str, extras: list[str], endings: tuple[str, ...], **values: object) -> None:
    template = Template((TEMPLATES / "deployment.jinja").read_text("utf-8"))
    (folder / script).write_bytes(template.render(package=PACKAGE, **values).encode())
    (folder / "requirements.txt").write_bytes("".join(f"{line}\n" for line in _requirements(extras)).encode())
    package, version = TEMPLATES.parent, metadata.version(NAME)
    with zipfile.ZipFile(folder / PACKAGE, "w") as archive:  # without dates, so that the same code gives the same file
        for file in sorted(file for file in package.rglob("*") if file.suffix in endings):
            name = f"{NAME}/{file.relative_to(package).as_posix()}"
            archive.writestr(zipfile.ZipInfo(name), file.read_bytes(), zipfile.ZIP_DEFLATED)
        stated = f"Metadata-Version: 2.1\nName: {NAME}\nVersion: {version}\n"
        archive.writestr(zipfile.ZipInfo(f"{NAME}-{version}.dist-info/METADATA"), stated)


def _requirements(extras: list[str]) -> list[str]:
    parsed = (re.fullmatch(r"""(.*?)(?:; *extra == ["'](\w+)["'])?""", line) for line in metadata.requires(NAME) or ())
    return [found[1] for found in parsed if found and found[2] in (None, *extras)]
