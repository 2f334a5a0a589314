"""What an addition does around a run, outside its loop. Each hook does nothing unless overridden."""

from collections.abc import Sequence

from ..data.examples import Examples
from ..model.configuration_uniter import Additions, UniterConfig
from ..model.modeling_uniter import UniterPreTrainedModel
from ..tasks.collator import Collator
from ..tasks.task import Settings

Figures = dict[str, float]


class Fitter:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def entries(self, start: UniterConfig, config: UniterConfig, examples: Examples) -> Additions:
        """What to mount on the model of `config`, which is about to be built from a checkpoint with `start`."""
        return {}

    def before_training(self, model: UniterPreTrainedModel, collator: Collator, corpora: Sequence[Examples]) -> None:
        """Fit the new model to its data."""

    def as_training_begins(
        self, model: UniterPreTrainedModel, examples: Examples, trains_vectors: bool
    ) -> Sequence[str]:
        """`trains_vectors`: an objective trains the encoder on texts and photos alone.

        Returns the keys of any photos that training must not see until `weigh` has run.
        """
        return ()

    def weigh(self, model: UniterPreTrainedModel, collator: Collator, unseen: Examples) -> Figures:
        """Measure, and change nothing: the figures may reach `after_training` by way of a saved state."""
        return {}

    def after_training(self, model: UniterPreTrainedModel, figures: Figures) -> None:
        """Finish the model that is about to be saved."""
