"""A Hub repository to publish to. A push replaces or deletes only what an earlier one wrote."""

import logging
import re
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from posixpath import dirname

from huggingface_hub import (
    CommitInfo,
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    ModelCard,
    ModelCardData,
)
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import httpx, validate_repo_id
from pydantic import TypeAdapter

from ..data.store import MANIFEST
from ..model.configuration_uniter import UniterConfig
from ..runtime.errors import UserError, refusals_as_mistakes
from ..runtime.files import json_text, read_json
from .card_parts import OPENING, Card, metadata_entry
from .cards import licence_identifier
from .hub_files import ADAPTER_CONFIG, CARD, CONFIG

logger = logging.getLogger(__name__)

Files = dict[str, Path]  # by their names in the repository, in the order in which they go up

DEPLOYMENT_FILES = ("handler.py", "requirements.txt")
RECORD = ".uniter-pushed.json"
FILES_PER_COMMIT = 90  # the Hub asks for fewer than 100
# In a repository of ours that has no record, these would be taken for part of the new model or store.
_REPLACED = r"adapter_(config\.json|model\.safetensors)|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
_REPLACED += r"|regions-[0-9a-f]{12}\.arrow"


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
