"""Every fitter, and their hooks as a training loop calls them. Python and the commands share this."""

import logging
import math
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np
from transformers import TrainerState

from ..data.examples import Examples
from ..model.modeling_uniter import UniterPreTrainedModel
from ..runtime.errors import UserError
from ..tasks.collator import Collator
from ..tasks.task import Settings
from .aligned_fit import AlignedFitter
from .anchoring import AnchoredStart
from .fitter import Figures, Fitter
from .set_aside import set_aside
from .shortcut_fit import ShortcutFitter
from .shortlist_fit import ShortlistFitter
from .stored_matcher import StoredMatcher

logger = logging.getLogger(__name__)

FITTERS = (AlignedFitter, AnchoredStart, ShortcutFitter, StoredMatcher, ShortlistFitter)
WEIGHED = "weighed_"  # marks the figures in a trainer's log


def require_not_fitted(model: UniterPreTrainedModel, validation: Iterable[Examples]) -> None:
    """Refuse validation photos that `start_model` was given."""
    for examples in validation:
        if len(seen := np.flatnonzero(np.isin(examples.photo_hashes, getattr(model, "fitted_to", ())))):
            raise UserError(
                f"{examples.where_photo(seen[0])}: `start_model` fitted this model to {len(seen)} of the "
                f"{len(examples.keys)} validation photos, so the score would reward remembering them. Split first, and "
                f"call start_model(train, validation=validation)."
            )


def make_fitters(settings: Settings) -> list[Fitter]:
    return [kind(settings) for kind in FITTERS]


class Fitting:
    """The fitters of a model from `start_model`, for the length of one run.

    Scores can be weighed only on photos that the encoder has not seen. So training takes `kept`, one for each corpus,
    until `joins_at`. The scores are weighed then, and from there on every second update takes `late`, the photos set
    aside, which gives them as many updates as the others had.
    """

    def __init__(
        self, model: UniterPreTrainedModel, collator: Collator, corpora: Sequence[Examples], objectives: Collection[str]
    ) -> None:
        self.collator = collator
        self.fitters: list[Fitter] = getattr(model, "fitters", None) or make_fitters({})
        trains_vectors = bool(corpora) and collator.trains_vectors(dict.fromkeys(objectives, 1.0))
        begun = (fitter.as_training_begins(model, corpora[0], trains_vectors) for fitter in self.fitters if corpora)
        self.kept, self.late = set_aside(corpora, [key for keys in begun for key in keys])
        if self.late is not None:
            logger.info("%d photos are set aside until the scores have been weighed on them.", len(self.late.keys))

    def joins_at(self, max_steps: int) -> int:
        """How many updates come before the first that takes `late`."""
        late = 0 if self.late is None else len(self.late)
        share = late / max(late + sum(map(len, self.kept)), 1)
        return max(max_steps - 2 * math.ceil(share * max_steps), math.ceil(max_steps / 2))

    def after_update(self, whole_model: Callable[[], UniterPreTrainedModel], state: TrainerState) -> None:
        if self.late is not None and state.global_step >= self.joins_at(state.max_steps) and not _logged(state):
            figures = {WEIGHED + name: value for name, value in self._weigh(whole_model()).items()}
            state.log_history.append({"step": state.global_step, **figures})

    def after_training(self, model: UniterPreTrainedModel, state: TrainerState | None = None, step: int = 0) -> Figures:
        """`step` is the update that the model's weights are from. Returns what was weighed."""
        if state is not None and self.late is not None and step > self.joins_at(state.max_steps):
            figures = _logged(state)
        else:  # these weights never saw the photos, so they can be weighed themselves
            figures = self._weigh(model)
        for fitter in self.fitters:
            fitter.after_training(model, figures)
        return figures

    def _weigh(self, model: UniterPreTrainedModel) -> Figures:
        if self.late is None:
            return {}
        weighed = (fitter.weigh(model, self.collator, self.late) for fitter in self.fitters)
        return {name: value for figures in weighed for name, value in figures.items()}


def _logged(state: TrainerState) -> Figures:
    entries = (item for entry in state.log_history for item in entry.items())
    return {name.removeprefix(WEIGHED): value for name, value in entries if name.startswith(WEIGHED)}
