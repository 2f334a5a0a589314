"""The fitter of VQA's shortcut, for small tables on regions that the starter does not read."""

from collections.abc import Sequence

import numpy as np
import torch

from ..data.examples import Examples
from ..model.configuration_uniter import Additions, UniterConfig
from ..model.linear_path import VqaShortcut, modality_means
from ..model.modeling_uniter import UniterPreTrainedModel
from ..model.packing import PhotoInputs, TextInputs
from ..tasks.collator import Collator
from ..tasks.recall import in_order
from ..tasks.running import on_device
from .fitter import Fitter
from .minimising import sample

STANDARDISING_ROWS = 512


class ShortcutFitter(Fitter):
    def entries(self, start: UniterConfig, config: UniterConfig, examples: Examples) -> Additions:
        is_inherited = "shortcut" in start.entries and start.task == config.task
        return {"shortcut": {}} if self.settings.get("vqa_shortcut", is_inherited) else {}

    @torch.no_grad()
    def before_training(self, model: UniterPreTrainedModel, collator: Collator, corpora: Sequence[Examples]) -> None:
        if not self.settings.get("anchored_start") or "shortcut.answers.3.weight" not in model.new_weights:
            return
        rows = sample(len(corpora[0]), STANDARDISING_ROWS)

        def work(places: np.ndarray) -> torch.Tensor:
            batch = on_device(model, collator.inputs(corpora[0], rows[places]))
            return modality_means(*model.uniter.embed(TextInputs.of(batch), PhotoInputs.of(batch)))

        means = in_order(model, collator.lengths(corpora[0], rows), work)
        spread = means.std(0, correction=0)
        VqaShortcut.on(model).standardiser.fit(means.mean(0), torch.where(spread > 1e-3, 1 / spread, 1.0))
        model.get_parameter("shortcut.answers.3.weight").zero_()  # a trained head starts with the same answers
