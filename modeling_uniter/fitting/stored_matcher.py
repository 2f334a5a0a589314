"""VQA's answer matcher. No run adds it, but a checkpoint or run that has one keeps it."""

from collections.abc import Sequence

from ..data.examples import Examples
from ..model.configuration_uniter import Additions, UniterConfig
from ..model.linear_path import AnswerMatcher
from ..model.modeling_uniter import UniterPreTrainedModel
from .fitter import Figures, Fitter


class StoredMatcher(Fitter):
    def entries(self, start: UniterConfig, config: UniterConfig, examples: Examples) -> Additions:
        stored = start.entries
        if config.task == "vqa" and stored.get("matcher") == {"answers": config.labels_checksum}:
            return {"linear_path": stored["linear_path"], "matcher": stored["matcher"]}
        return {}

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
