"""The part of `UniterTrainer` that describes and publishes what it saves."""

import logging
import os
import shutil
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from transformers import Trainer
from transformers.trainer_utils import HubStrategy

from ..checkpoints.card_text import CARD
from ..checkpoints.cards import write_card
from ..checkpoints.curves import plot_curves
from ..checkpoints.publishing import hub_errors, stage, upload
from ..tasks.task import Metrics
from .run_record import describe_run
from .states import DRAFTS

logger = logging.getLogger(__name__)


class SharingTrainer(Trainer):
    """Trainer would upload its whole output folder, with any regions in it, and adapters that point to local bases."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.settings: dict[str, Any] = {}  # the task's, where neither the config nor the collator keeps them
        self._results: dict[int, dict[str, Metrics]] = {}  # by update, then by data set
        self._uploads: ThreadPoolExecutor | None = None
        self._last_upload: Future[Any] | None = None

    def _load_best_model(self) -> None:
        super()._load_best_model()
        self._results[self.state.global_step] = self._results.get(self.state.best_global_step, {})

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        super()._save(output_dir, state_dict)
        if self.args.should_save:
            self._describe(Path(output_dir or self.args.output_dir))

    def _describe(self, folder: Path, **metadata: Any) -> None:
        destination = Path(*(part for part in folder.absolute().parts if part != DRAFTS))
        if destination.resolve() == Path(self.args.output_dir).resolve():
            plot_curves(self.state.log_history, folder)
        origin = describe_run(self, self._results.get(self.state.global_step, {}))
        write_card(folder, origin, os.path.abspath(destination), **metadata)

    def create_model_card(
        self, language: Any = None, license: str | None = None, tags: Any = None, model_name: Any = None, **more: Any
    ) -> None:
        """Write the card and the curves of the model in the output folder, which is saved first if it is not there."""
        if not Path(self.args.output_dir, "config.json").exists():
            self.save_model(_internal_call=True)
        if self.args.should_save:
            tags, datasets = ([v] if isinstance(v, str) else v for v in (tags, more.get("dataset_tags")))
            given = {"language": language, "license": license, "tags": tags, "model_name": model_name}
            self._describe(
                Path(self.args.output_dir), **given, datasets=datasets, base_model=more.get("finetuned_from")
            )

    def init_hf_repo(self, *args: Any, **kwargs: Any) -> None:
        with hub_errors(self.args.hub_model_id or Path(self.args.output_dir).absolute().name):
            super().init_hf_repo(*args, **kwargs)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        """Save the model and publish it as `uniter push` does. `card` goes to `create_model_card`."""
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        if self.hub_model_id is None:
            self.init_hf_repo(token=token, **({} if private is None else {"private": private}))
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        if card:
            self.create_model_card(**card)
        job = self._publish(Path(self.args.output_dir), commit_message, token, revision)
        return job.result() if blocking else job

    def publish_saved(self) -> None:
        """As `push_to_hub`, for the model that is already in the output folder."""
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        if self.is_world_process_zero():
            self._publish(Path(self.args.output_dir), "End of training").result()

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        args, is_busy = self.args, self._last_upload is not None and not self._last_upload.done()
        if (
            self.is_world_process_zero()
            and args.hub_strategy != HubStrategy.END
            and (args.hub_always_push or not is_busy)
        ):
            folder = Path(checkpoint_folder)
            states = {HubStrategy.CHECKPOINT: "last-checkpoint", HubStrategy.ALL_CHECKPOINTS: folder.name}
            message = f"Training in progress, step {self.state.global_step}"
            self._publish(folder, message, state_name=states.get(args.hub_strategy)).add_done_callback(_report)

    def _publish(
        self, source: Path, message: str | None, token: Any = None, revision: Any = None, state_name: str | None = None
    ) -> Future[Any]:
        """Staged now, since the run goes on to change and delete its files, and uploaded in the background."""
        scratch = tempfile.TemporaryDirectory()
        folder, api = Path(scratch.name), HfApi(token=token or self.args.hub_token)
        files = stage(source, folder, self.hub_model_id)
        if state_name:
            shutil.copytree(source, folder / state_name, ignore=shutil.ignore_patterns("training_args.bin", CARD))
            files |= {path.relative_to(folder).as_posix(): path for path in (folder / state_name).rglob("*.*")}

        def work() -> Any:
            with scratch, hub_errors(self.hub_model_id):
                return upload(api, files, self.hub_model_id, revision or self.args.hub_revision, message)

        self._uploads = self._uploads or ThreadPoolExecutor(1)  # one thread keeps the commits in order
        self._last_upload = self._uploads.submit(work)
        return self._last_upload

    def _finish_current_push(self) -> None:
        if self._last_upload is not None:
            self._last_upload.exception()


def _report(job: Future[Any]) -> None:
    if error := job.exception():
        logger.warning("Training goes on, though this upload failed: %s", error)
