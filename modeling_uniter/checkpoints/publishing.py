"""`uniter push` as a function. Only files that are written anew go up, so nothing else in a folder can leak."""

import logging
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from posixpath import dirname

import torch
from huggingface_hub import (
    CommitInfo,
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    DatasetCard,
    DatasetCardData,
    HfApi,
    ModelCard,
    ModelCardData,
    SpaceCardData,
)
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import httpx, validate_repo_id
from jinja2 import Template
from pydantic import TypeAdapter

from ..data.store import MANIFEST, RegionStore, store_files
from ..model.configuration_uniter import UniterConfig
from ..original.checkpoints import is_url
from ..runtime.errors import UserError, refusals_as_mistakes
from ..runtime.files import PathLike, json_text, read_json
from .cards import (
    OPENING,
    PACKAGE,
    TEMPLATES,
    Card,
    derive_card,
    describe_extractor,
    licence_identifier,
    lower_bounds,
    metadata_entry,
    requirements,
    write_sealed,
)
from .hub_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CARD, CONFIG, GRAPHS, is_export, is_hub_name
from .loading import (
    convert_checkpoint,
    is_original,
    read_checkpoint,
    read_config,
    read_processor,
    require_finished,
    require_none_lacking,
    stated_base,
)
from .starter import STARTER_TASKS, is_starter_name, starter

logger = logging.getLogger(__name__)

Files = dict[str, Path]  # by their names in the repository, in the order in which they go up

DEPLOYMENT_FILES = ("handler.py", "requirements.txt")
RECORD = ".uniter-pushed.json"
FILES_PER_COMMIT = 90  # the Hub asks for fewer than 100
# In a repository of ours that has no record, these would be taken for part of the new model or store.
_REPLACED = r"adapter_(config\.json|model\.safetensors)|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
_REPLACED += r"|regions-[0-9a-f]{12}\.arrow"

ARCHIVE, MODEL = f"{PACKAGE}.zip", "model"
ENDINGS = (".py", ".yaml", ".json", ".html", ".css", ".js", ".md", ".jinja")


@dataclass
class _Pushed:
    """The files that pushes wrote, and the fingerprint of each part of the card as the last one gave it."""

    files: list[str] = field(default_factory=list)
    card: dict[str, str] = field(default_factory=dict)


class Repository:
    def __init__(
        self,
        repo_id: str,
        *,
        kind: str = "model",
        private: bool | None = None,
        revision: str | None = None,
        token: str | None = None,
    ) -> None:
        self.name, self.kind, self.private, self.revision = repo_id, kind, private, revision
        self.api = HfApi(token=token)
        with self._asking():
            validate_repo_id(repo_id)
            if "/" not in repo_id:  # the card's snippet needs the whole name
                self.name = f"{self.api.whoami()['name']}/{repo_id}"

    def create(self) -> None:
        """Make the repository and the branch if they are new."""
        with self._asking():
            sdk = "gradio" if self.kind == "space" else None
            self.api.create_repo(self.name, repo_type=self.kind, private=self.private, exist_ok=True, space_sdk=sdk)
            if self.private and not self.api.repo_info(self.name, repo_type=self.kind).private:
                raise UserError(f"{self.name} exists and is public. Make it private, or choose another name.")
            if self.revision and self.revision != "main" and not self.revision.startswith("refs/pr/"):
                self.api.create_branch(self.name, branch=self.revision, repo_type=self.kind, exist_ok=True)

    def publish(self, files: Files, message: str | None = None, license: str | None = None) -> CommitInfo:
        """In one commit if they fit. Files that these replace go last, so the earlier model or store stays whole."""
        self.create()
        with self._asking(), tempfile.TemporaryDirectory() as scratch:
            there = set(self.api.list_repo_files(self.name, revision=self.revision, repo_type=self.kind))
            earlier = self._earlier_push(there, files, scratch)
            # Users write these for themselves too, and then theirs stay.
            theirs = there.intersection(DEPLOYMENT_FILES).difference(earlier.files) if self.kind == "model" else set()
            files = {name: path for name, path in files.items() if name not in theirs}
            if foreign := sorted(there & {*files, ADAPTER_CONFIG} - {*earlier.files, CARD}):
                raise UserError(f"{self.name} has a {foreign[0]} that no push wrote. Delete it, or push elsewhere.")
            folders = set(map(dirname, files))
            stale = [name for name in earlier.files if name in there and name not in files and dirname(name) in folders]
            card = self._card(files[CARD], self._fetch(CARD, scratch) if CARD in there else None, earlier, license)
            pushed = _Pushed(sorted({*earlier.files, *files}), Card.read(files[CARD]).fingerprints())
            changes: list[CommitOperation] = [CommitOperationAdd(CARD, card)]  # first, since the Hub may refuse it
            changes += [CommitOperationAdd(name, path) for name, path in files.items() if name != CARD]
            changes += map(CommitOperationDelete, stale)
            for start in range(0, len(changes), FILES_PER_COMMIT):
                if start + FILES_PER_COMMIT >= len(changes):
                    pushed.files = sorted({*pushed.files} - {*stale})
                record = CommitOperationAdd(RECORD, json_text(asdict(pushed)).encode())
                commit = self.api.create_commit(
                    self.name,
                    [record, *changes[start : start + FILES_PER_COMMIT]],
                    commit_message=message or f"Upload {self.kind}",
                    revision=self.revision,
                    repo_type=self.kind,
                )
        return commit

    def _earlier_push(self, there: Collection[str], files: Files, scratch: str) -> _Pushed:
        if RECORD in there:
            return TypeAdapter(_Pushed).validate_python(read_json(self._fetch(RECORD, scratch)))
        config = read_json(self._fetch(CONFIG, scratch)) if CONFIG in there else {}
        is_ours = MANIFEST in there or config.get("model_type") == UniterConfig.model_type
        card = Card.read(self._fetch(CARD, scratch)) if CARD in there else Card("")
        names = there if is_ours else ()
        own = [name for name in names if name in files.keys() - DEPLOYMENT_FILES or re.fullmatch(_REPLACED, name)]
        card.unedited |= {*Card(ModelCard.from_template(ModelCardData()).content).fingerprints().values()}  # blanks
        return _Pushed(own, card.own_fingerprints())

    def _card(self, local: Path, remote: Path | None, earlier: _Pushed, license: str | None) -> bytes:
        """The local card, but for what was edited on the Hub."""
        ours, card = Card.read(local), Card.read(remote or local)
        is_written_there = card.parts[OPENING] and not earlier.card  # and so it wants none of our parts
        if remote and (both := card.merge(ours, ours.fingerprints() if is_written_there else earlier.card)):
            logger.warning("The card of %s keeps what was edited on the Hub in: %s", self.name, ", ".join(both))
        if license:
            card.parts["license:"] = metadata_entry("license", licence_identifier(license))
        same = (path for path in (local, remote) if path and Card.read(path).fingerprints() == card.fingerprints())
        return path.read_bytes() if (path := next(same, None)) else card.text().encode()

    def _fetch(self, name: str, scratch: str) -> Path:
        return Path(
            self.api.hf_hub_download(self.name, name, repo_type=self.kind, revision=self.revision, cache_dir=scratch)
        )

    @contextmanager
    def _asking(self) -> Iterator[None]:
        failure = f"{self.name} could not be published"
        with refusals_as_mistakes(failure):
            try:
                yield
            except httpx.HTTPError as error:
                status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
                raise OSError(f"{failure}: {str(error).strip()}\n{self._advice(status)}") from error

    def _advice(self, status: int | None) -> str:
        if status in (401, 403):
            return "Run `hf auth login` with a token that may write there."
        if status == 402 and self.kind == "space":
            return (
                "The Hub hosts this kind of Space only on a paid plan: PRO, Team or Enterprise. Without one, leave out "
                "--space to publish the model, and run the page yourself with `uniter serve`."
            )
        if status == 402:
            return "The account's plan does not cover this. See its billing settings."
        return "Push again to go on."


def push_to_hub(
    source: PathLike,
    repo_id: str,
    *,
    private: bool | None = None,
    license: str | None = None,
    revision: str | None = None,
    commit_message: str | None = None,
    token: str | None = None,
    task: str | None = None,
    space: bool = False,
) -> dict[str, str]:
    """Publish a checkpoint, adapter, export or region store. One of the original's checkpoints is converted first.

    Args:
        source: Its folder. An adapter whose base is a local folder goes up merged, and a store as a dataset.
        repo_id: The repository, such as `your-name/uniter-vqa`.
        private: Make a new repository private, and refuse one that exists and is public.
        license: Its Hub identifier, such as `mit`, for the card.
        revision: The branch, which is made if it is new.
        commit_message: By default "Upload model" or "Upload dataset".
        token: By default that of `hf auth login`.
        task: Which starter to publish, if `source` is `starter`: by default that for `retrieval`.
        space: Publish the page of `uniter serve` as a Space, with the model inside. The starter's has all its tasks.
    """
    is_whole_starter = is_starter_name(source) and task is None
    if is_starter_name(source):
        source = starter(task or STARTER_TASKS[0])
    elif task:
        raise UserError(f"--task chooses among the starters. {source} is published as it is.")
    if not (is_url(source) or os.path.exists(source)):
        raise FileNotFoundError(f"{source} does not exist. Give a local checkpoint, adapter, export or store.")
    require_finished(source)
    is_store = Path(source, MANIFEST).is_file()
    if space and (is_store or Path(source, "index.json").is_file()):
        raise UserError(f"A Space serves a model, and {source} is none. Stores and indexes hold what your photos show.")
    kind = "space" if space else "dataset" if is_store else "model"
    repository = Repository(repo_id, kind=kind, private=private, revision=revision, token=token)
    with tempfile.TemporaryDirectory() as staged, tempfile.TemporaryDirectory() as scratch:
        if not is_store and (is_url(source) or is_original(source)):
            convert_checkpoint(source, scratch)
            source = scratch
        if space:
            files = _stage_space(None if is_whole_starter else Path(source), Path(staged), repository.name)
        else:
            files = (_stage_store if is_store else stage)(Path(source), Path(staged), repository.name)
        commit = repository.publish(files, commit_message, license)
    return {"repo_id": repository.name, "repo_type": kind, "url": str(commit.repo_url), "commit": commit.oid}


def stage(source: Path, folder: Path, repo_id: str) -> Files:
    """Write into `folder` all that others need of the checkpoint, and nothing more."""
    _stage_model(source, folder, repo_id)
    return _deploy(folder, is_space=False)


def _stage_space(source: Path | None, folder: Path, repo_id: str) -> Files:
    """Without a checkpoint, it serves the starter."""
    if source is not None:
        (folder / MODEL).mkdir()
        _stage_model(source, folder / MODEL, repo_id)
    lowest = lower_bounds()["gradio"]  # a Space installs this very version beside the requirements
    title, version = repo_id.partition("/")[2], lowest + ".0" * (2 - lowest.count("."))
    data = SpaceCardData(
        title=title, sdk="gradio", sdk_version=version, app_file="app.py", python_version="3.11", tags=["uniter"]
    )
    text = "# UNITER\n\nA page for trying a [UNITER](https://arxiv.org/abs/1909.11740) model on your own photos.\n"
    write_sealed(f"---\n{data.to_yaml()}\n---\n\n{text}", folder)
    return _deploy(folder, is_space=True, with_starter=source is None)


def _deploy(folder: Path, is_space: bool, with_starter: bool = False) -> Files:
    """Add a script and a copy of this package. A requirement would install whatever an index holds under its name."""
    template = Template((TEMPLATES / "deployment.jinja").read_text("utf-8"))
    script = template.render(package=ARCHIVE, is_space=is_space, source="[]" if with_starter else f'HERE / "{MODEL}"')
    (folder / ("app.py" if is_space else "handler.py")).write_bytes(script.encode())
    stated = (line.partition("; extra") for line in metadata.requires(PACKAGE) or ())
    needed = [requirement for requirement, _, extra in stated if not extra or (is_space and "serve" in extra)]
    (folder / "requirements.txt").write_bytes("".join(f"{line}\n" for line in needed).encode())
    package, version = TEMPLATES.parent, metadata.version(PACKAGE)
    with zipfile.ZipFile(folder / ARCHIVE, "w") as archive:  # without dates, so that the same code gives the same file
        for file in sorted(package.rglob("*")):
            if file.suffix in ENDINGS or (with_starter and file.suffix == ".npz"):
                name = f"{PACKAGE}/{file.relative_to(package).as_posix()}"
                archive.writestr(zipfile.ZipInfo(name), file.read_bytes(), zipfile.ZIP_DEFLATED)
        about = f"Metadata-Version: 2.1\nName: {PACKAGE}\nVersion: {version}\n"
        archive.writestr(zipfile.ZipInfo(f"{PACKAGE}-{version}.dist-info/METADATA"), about)
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def _stage_model(source: Path, folder: Path, repo_id: str) -> None:
    note, copied = "", []
    if is_export(source):
        processor = read_processor(source, read_config(source))
        copied = [CONFIG, *(graph + suffix for graph in GRAPHS for suffix in ("", ".data"))]
    else:
        base = stated_base(source) if (source / ADAPTER_CONFIG).exists() else None
        if base is None:
            read_config(source)  # refuses a text model
        with torch.random.fork_rng(devices=[]):  # a run that pushes must draw the same numbers as one that does not
            checkpoint = read_checkpoint(source)
            if base and is_hub_name(base) and base != repo_id:
                copied = [ADAPTER_CONFIG, ADAPTER_WEIGHTS, "adapter_model.bin"]
                checkpoint.config.save_pretrained(folder)
            else:
                model = checkpoint.whole()
                require_none_lacking(source, model.new_weights)
                model.save_pretrained(folder)
                note = "Its adapter is merged into the base." if base else ""
        processor = checkpoint.processor
    for name in copied:
        if (source / name).exists():
            shutil.copyfile(source / name, folder / name)
    processor.save_pretrained(folder)
    if local := [value for value in (processor.extractor or {}).values() if os.path.isabs(str(value))]:
        logger.warning("The extractor uses %s, so others can give this model regions, but not photos.", local[0])
    derive_card(source, folder, repo_id, note)


def _stage_store(source: Path, folder: Path, repo_id: str) -> Files:
    """The store's files where they are, and its card: a README that the user put there, or ours in `folder`."""
    if not len(store := RegionStore(source)):
        raise UserError(f"{source} holds no photos yet. Run `uniter extract` again.")
    configs = [{"config_name": "default", "data_files": "regions-*.arrow"}]
    card = DatasetCard.from_template(
        DatasetCardData(license="unknown", tags=["uniter"], configs=configs),
        str(TEMPLATES / "store_card.md"),
        photos=len(store),
        regions=int(store.catalog["num_regions"].to_numpy().sum(dtype=int)),
        extractor=describe_extractor(store.extractor, store.feature_size),
        packages=requirements(PACKAGE),
        repo_id=repo_id,
    )
    write_sealed(card.content, folder)
    own = source / CARD
    return {CARD: own if own.exists() else folder / CARD} | {name: source / name for name in store_files(source)}
