"""A probing folder as an owned output: each probe's study, and each backbone's features, head and result."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NotRequired, TypedDict

from ..runtime.errors import MISTAKES, UserError
from ..runtime.files import PathLike, read_json
from ..runtime.identity import Identity, changed_parts, digest
from ..runtime.outputs import OwnedFolder
from ..training.states import STATE_FILES, remove_states
from .probe import Scores

OWNER = "probe"
STUDY, RESULT, REPORT, PAGE = "study.json", "result.json", "report.json", "report.html"
TABLES, PLOT = ("report.csv", "report.tex"), "report.png"
PAGE_TITLE = "Semantics against localization"
PHOTOS = "the photos"  # format 1 did not record this part of a study's settings
_STATE_FILES = rf"{STATE_FILES}|training_args\.bin"


class Study(TypedDict):
    settings: Identity
    classes: list[str]
    sample: dict[str, dict[str, int]]


class Result(TypedDict):
    backbone: str
    run: str
    scores: Scores
    samples: list[str]
    seed: NotRequired[int]  # if it is one of several


def backbone_folder(backbone: str) -> str:
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', backbone).strip('-')[-60:]}-{digest(backbone)[:6]}"


class ProbeFolder(OwnedFolder):
    def __init__(self, path: PathLike, probes: Iterable[str]) -> None:
        super().__init__(path, OWNER)
        self.probes = list(probes)

    def adopt_unrecorded(self) -> None:
        for probe in self.probes:
            if _fields_of(self.path / probe / STUDY) == Study.__required_keys__:
                self.adopt(f"{probe}/{STUDY}", partial(self._adopted_files, self.path / probe))

    def _adopted_files(self, probe: Path) -> Iterator[str]:
        for head in probe.glob("*/head-*/"):
            states = (file for file in head.glob("checkpoint-*/*") if re.fullmatch(_STATE_FILES, file.name))
            OwnedFolder(head, OWNER).claim(*(file.relative_to(head).as_posix() for file in states))
        results = [file for file in probe.glob(f"*/{RESULT}") if _fields_of(file) == Result.__required_keys__]
        for file in [*results, *probe.glob("sample-?.*"), *probe.glob("*/sample-?.*")]:
            yield file.relative_to(self.path).as_posix()
        if (reported := _fields_of(self.path / REPORT)) and reported <= set(self.probes):
            yield REPORT
        if (self.path / PAGE).is_file() and f"<title>{PAGE_TITLE}".encode() in (self.path / PAGE).read_bytes():
            yield PAGE

    def study(self, probe: str) -> Study:
        return read_json(self.path / probe / STUDY)

    def is_of_format_1(self, probe: str) -> bool:
        return self.owns(f"{probe}/{STUDY}") and PHOTOS not in self.study(probe)["settings"]

    def results(self, probe: str) -> dict[Path, Result]:
        """By each backbone's folder."""
        names = [name for name in sorted(self.recorded_files(probe)) if name.endswith(RESULT) and self.owns(name)]
        return {(self.path / name).parent: read_json(self.path / name) for name in names}

    def begin(self, probe: str, study: Study, overwrite: bool) -> None:
        """One folder's backbones are compared, so all of them must have had the same data and options."""
        earlier = self.study(probe)["settings"] if self.owns(f"{probe}/{STUDY}") else {}
        if changed := changed_parts(earlier, study["settings"]):
            if self.results(probe) and not overwrite:
                raise UserError(
                    f"{self.path / probe} holds results that differ in {', '.join(changed)}. Choose another "
                    f"--output-dir, or replace them with --overwrite, which keeps the features."
                )
            self.remove(self.recorded_files(probe))
        self.write_json(f"{probe}/{STUDY}", study)

    def head_states(self, backbone: Path, run: str) -> OwnedFolder:
        """The folder of this run's states. Those of the backbone's other runs are removed."""
        own = backbone / f"head-{run[:8]}"
        for other in set(backbone.glob("head-*/")) - {own}:
            remove_states(OwnedFolder(other, OWNER), kept=[])
        return OwnedFolder(own, OWNER)


def _fields_of(file: Path) -> set[str]:
    with suppress(*MISTAKES):
        return set(content) if isinstance(content := read_json(file), dict) else set()
    return set()
