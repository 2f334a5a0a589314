"""From a trainer that is ready to a finished output folder, by way of any state that is already there."""

from collections.abc import Callable
from contextlib import ExitStack

from ..runtime.files import sole_writer
from ..runtime.processes import on_every_process, on_main
from .run_folder import RunFolder
from .run_record import provenance
from .trainer import UniterTrainer

Result = dict[str, object]


def run_to_the_end(trainer: UniterTrainer, folder: RunFolder, updates: int) -> Result:
    args = trainer.args

    def on_savers(work: Callable[[], None]) -> None:
        on_every_process(work if args.should_save else lambda: None)

    def save() -> None:
        trainer.stop_sharding()
        on_every_process(lambda: trainer.save_model(_internal_call=True))  # not pushed: the card lacks the results

    with ExitStack() as held:
        on_main(lambda: held.enter_context(sole_writer(folder.path)))
        if result := on_main(folder.stored_result):  # another process may have finished it meanwhile
            return result
        state = on_main(folder.state_to_resume)
        trainer.run_id, trainer.inputs, trainer.when_trained = folder.run_id, folder.models, save
        trainer.require_resumable(state)
        on_savers(lambda: folder.begin(state, updates, provenance(trainer)))
        figures = trainer.train(resume_from_checkpoint=state).metrics
        result = {"output_dir": args.output_dir, "task": trainer.model.task, "steps": trainer.state.global_step}
        if trainer.keep_best:
            result["best_step"] = trainer.state.best_global_step
        result |= {name: figures[name] for name in ("train_loss", "train_runtime")} | trainer.fitted
        if trainer.final_dataset is not None:
            scores = trainer.score_at_the_end()
            result |= {name.removeprefix("eval_"): value for name, value in scores.metrics.items()}
            for measured in scores.results.values():
                result |= {name: value for name, value in measured.items() if isinstance(value, str)}
            on_savers(trainer.create_model_card)
        on_savers(trainer.save_state)
        on_savers(lambda: folder.finish(result, provenance(trainer)))
        if args.push_to_hub:
            on_every_process(lambda: bool((job := trainer.publish_saved("End of training")) and job.result()))
        return result
