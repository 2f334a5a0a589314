"""The shortlist's fitter: the linear path before training, and the scores' weights against the trained encoder."""

import copy
import logging
from collections.abc import Sequence

from ..data.examples import Examples
from ..model.configuration_uniter import Additions, LinearPathEntry, UniterConfig
from ..model.linear_path import LinearPath
from ..model.modeling_uniter import UniterPreTrainedModel
from ..tasks.collator import Collator
from ..tasks.recall import score_weights
from ..tasks.registry import get_task
from .calibration import calibrate, path_recall
from .fitter import Figures, Fitter
from .linear_fit import PairFeatures, fitted_path
from .set_aside import FEWEST_PHOTOS, photos_to_set_aside, set_aside

logger = logging.getLogger(__name__)


class ShortlistFitter(Fitter):
    is_wanted = False  # the model is new from `start_model`, for a task that searches
    with_encoder = False  # the encoder's own vectors are worth weighing
    trial: LinearPath | None = None  # the linear path as it is without the photos set aside
    aside: Sequence[str] = ()

    def entries(self, start: UniterConfig, config: UniterConfig, examples: Examples) -> Additions:
        """A start's path goes on only if it is fitted again, and its weights never: training makes them stale."""
        self.is_wanted = "linear_steps" in get_task(examples.task).settings
        self.with_encoder = score_weights(start)["encoder"] > 0
        if self.settings.get("linear_steps"):
            return {"linear_path": start.entries.get("linear_path", LinearPathEntry(classes=examples.num_classes or 0))}
        if self.is_wanted and "linear_path" in start.entries:
            logger.info("Leaving the start's linear path behind: `linear_steps` is not set.")
        return {}

    def before_training(self, model: UniterPreTrainedModel, collator: Collator, corpora: Sequence[Examples]) -> None:
        if not (steps := self.settings.get("linear_steps")):
            return
        logger.info("Fitting the linear path.")
        self.aside = photos_to_set_aside(corpora[0])
        (kept, unseen), path = set_aside(corpora, self.aside), LinearPath.on(model)
        is_new = f"{LinearPath.name}.text_bank" in model.new_weights
        pairs = [PairFeatures.read(model, collator, examples) for examples in kept]
        self.trial = fitted_path(path, PairFeatures.join(pairs), steps, is_new)
        if not is_new and not (unseen and _gain(model, collator, unseen, self.trial) > 0):
            logger.info("Keeping the checkpoint's linear path: these pairs are not shown to improve it.")
            self.trial = copy.deepcopy(path)
        elif unseen is None:
            path.load_state_dict(self.trial.state_dict())
        else:
            pairs.append(PairFeatures.read(model, collator, unseen))
            path.load_state_dict(fitted_path(path, PairFeatures.join(pairs), steps, is_new).state_dict())

    def as_training_begins(
        self, model: UniterPreTrainedModel, examples: Examples, trains_vectors: bool
    ) -> Sequence[str]:
        self.with_encoder |= trains_vectors
        if not self.is_wanted or (self.trial is None and not trains_vectors):
            return ()
        if not (aside := self.aside if self.trial is not None else photos_to_set_aside(examples)):
            logger.warning("With under %d photos the scores cannot be weighed: search will not re-rank.", FEWEST_PHOTOS)
        return aside

    def weigh(self, model: UniterPreTrainedModel, collator: Collator, unseen: Examples) -> Figures:
        return calibrate(model, self.trial and self.trial.to(model.device), collator, unseen, self.with_encoder)

    def after_training(self, model: UniterPreTrainedModel, figures: Figures) -> None:
        if "rerank_weight" in figures:
            weights = {"encoder": figures["encoder_weight"], "rerank": figures["rerank_weight"]}
            model.config.additions = {**model.config.entries, "score_weights": weights}
        self.is_wanted = False  # another run would find no photo that the encoder has not seen


def _gain(model: UniterPreTrainedModel, collator: Collator, unseen: Examples, trial: LinearPath) -> float:
    return path_recall(model, trial, collator, unseen) - path_recall(model, LinearPath.on(model), collator, unseen)
