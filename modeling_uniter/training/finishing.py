"""From a trainer that is ready to a finished output folder, by way of any state that is already there."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..runtime.files import remove_drafts, sole_writer, writing
from ..runtime.processes import on_every_process, on_main
from ..runtime.stopping import stops_deferred
from .output_folder import RunFolder, install_model
from .states import DRAFTS
from .trainer import UniterTrainer

Finish = Callable[[Any], dict[str, float]]


def run_to_the_end(trainer: UniterTrainer, folder: RunFolder, finish: Finish | None) -> dict[str, Any]:
    args = trainer.args

    def on_savers(work: Callable[[], Any]) -> None:
        on_every_process(work if args.should_save else lambda: None)

    with ExitStack() as held:
        on_main(lambda: held.enter_context(sole_writer(folder.path)))
        if result := on_main(folder.stored_result):  # another process may have finished it meanwhile
            return result
        state, trainer.run_id = on_main(folder.state_to_resume), folder.run_id
        trainer.require_resumable(state)
        on_savers(lambda: folder.begin(from_the_start=state is None))
        on_savers(lambda: remove_drafts(folder.path))
        figures = trainer.train(resume_from_checkpoint=state).metrics
        with stops_deferred():  # without a last state, the whole run would be lost
            trainer.stop_sharding()
            fitted = finish(trainer.model) if finish else {}
            draft = folder.path / DRAFTS
            on_savers(lambda: shutil.rmtree(draft, ignore_errors=True))
            try:
                with writing(folder.path):
                    trainer.save_model(str(draft), _internal_call=True)  # not pushed: the card lacks the results
                    on_savers(lambda: install_model(draft, Path(args.output_dir)))
            finally:
                if args.should_save:
                    shutil.rmtree(draft, ignore_errors=True)
        result = {"output_dir": args.output_dir, "task": trainer.task.name, "steps": trainer.state.global_step}
        result |= {name: figures[name] for name in ("train_loss", "train_runtime")} | fitted
        if trainer.eval_dataset is not None:
            result |= {name.removeprefix("eval_"): value for name, value in trainer.evaluate().items()}
        trainer.save_state()
        trainer.create_model_card()
        on_savers(lambda: folder.finish(result))
        if args.push_to_hub:
            trainer.publish_saved()
        return result
