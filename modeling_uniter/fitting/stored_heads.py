"""VQA's shortcut and answer matcher. No run adds them, but a checkpoint or run that has them keeps them."""

from collections.abc import Sequence

from ..data.examples import Examples
from ..model.answer_matcher import AnswerMatcher
from ..model.configuration_uniter import Additions, UniterConfig
from ..model.uniter_model import UniterPreTrainedModel
from .fitter import Figures, Fitter


def stored_heads(config: UniterConfig) -> dict[str, object]:
    return {name: entry for name, entry in config.entries.items() if name in ("shortcut", "matcher")}


class StoredHeads(Fitter):
    def entries(self, start: UniterConfig, config: UniterConfig, examples: Examples) -> Additions:
        stored, kept = start.entries, Additions()
        if config.task == "vqa" and "shortcut" in stored:
            kept["shortcut"] = stored["shortcut"]
        if config.task == "vqa" and stored.get("matcher") == {"answers": config.labels_checksum}:
            kept |= {"matcher": stored["matcher"], "linear_path": stored["linear_path"]}
        return kept

    def as_training_begins(
        self, model: UniterPreTrainedModel, examples: Examples, trains_vectors: bool
    ) -> Sequence[str]:
        """Beside a matcher that knows the training questions, the encoder's head would have little left to learn."""
        if AnswerMatcher.is_on(model):
            AnswerMatcher.on(model).rests_in_training = True
        return ()

    def after_training(self, model: UniterPreTrainedModel, figures: Figures) -> None:
        if AnswerMatcher.is_on(model):
            AnswerMatcher.on(model).rests_in_training = False
