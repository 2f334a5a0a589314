"""Publishing while a run goes on. Trainer would upload its whole folder, regions and adapters of local bases too."""

import logging
import shutil
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import CommitInfo
from transformers import TrainingArguments
from transformers.trainer_utils import HubStrategy

from ..checkpoints.hub_files import CARD
from ..checkpoints.publishing import Repository, stage
from .states import step_of

logger = logging.getLogger(__name__)


def repository_of(args: TrainingArguments, **given: str | bool | None) -> Repository:
    options = {"private": args.hub_private_repo, "revision": args.hub_revision, "token": args.hub_token}
    options |= {name: value for name, value in given.items() if value is not None}
    return Repository(args.hub_model_id or Path(args.output_dir).absolute().name, **options)


class Uploads:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)  # one keeps the commits in order
        self._last: Future[CommitInfo] | None = None

    def start(self, source: Path, repository: Repository, message: str | None, whole_as: str | None = None) -> Future:
        """It is staged now, since the run goes on to change and delete its files."""
        scratch = tempfile.TemporaryDirectory()
        folder = Path(scratch.name)
        files = stage(source, folder, repository.name)
        if whole_as:
            shutil.copytree(source, folder / whole_as, ignore=shutil.ignore_patterns("training_args.bin", CARD))
            files |= {path.relative_to(folder).as_posix(): path for path in (folder / whole_as).rglob("*.*")}

        def work() -> CommitInfo:
            with scratch:
                return repository.publish(files, message)

        self._last = self._thread.submit(work)
        return self._last

    def offer_state(self, state: Path, repository: Repository, args: TrainingArguments) -> None:
        is_busy = self._last is not None and not self._last.done()
        if args.hub_strategy != HubStrategy.END and (args.hub_always_push or not is_busy):
            names = {HubStrategy.CHECKPOINT: "last-checkpoint", HubStrategy.ALL_CHECKPOINTS: state.name}
            message = f"Training in progress, step {step_of(state)}"
            self.start(state, repository, message, names.get(args.hub_strategy)).add_done_callback(_report)

    def wait(self) -> None:
        if self._last is not None:
            self._last.exception()


def _report(job: Future) -> None:
    if error := job.exception():
        logger.warning("Training goes on, though this upload failed: %s", error)
