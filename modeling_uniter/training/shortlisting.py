"""A run's shortlist: fitted before training, and weighed against the trained encoder after it."""

import copy
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from accelerate import PartialState

from ..checkpoints.card_text import code
from ..checkpoints.cards import derive_card
from ..checkpoints.loading import read_checkpoint
from ..data.examples import Examples
from ..fitting.calibration import FEWEST_PHOTOS, calibrate, photos_to_set_aside, shortlist_recall
from ..fitting.linear_fit import PairFeatures, fit_linear_path
from ..fitting.starting import shortlist_fields
from ..runtime.errors import UserError
from ..runtime.files import PathLike, require_other_file
from ..tasks.collator import Collator
from ..tasks.pretraining_collator import require_negatives
from ..tasks.registry import get_collator, get_task
from .inputs import as_tables, load_examples
from .output_folder import check_output
from .run_record import data_name

logger = logging.getLogger(__name__)

LINEAR_STEPS = 200


class ShortlistFit:
    """Sets photos aside from the first corpus, and fits the linear path to `kept`, the rest of every corpus."""

    def __init__(self, model: Any, collator: Collator, corpora: Sequence[Examples], steps: int) -> None:
        self.collator, self.steps = collator, steps
        for examples in corpora:
            collator.check_once(examples)
        keys = pa.array(photos_to_set_aside(corpora[0]), pa.string())
        masks = [np.asarray(pc.is_in(examples.keys, keys))[examples.photos[:, 0]] for examples in corpora]
        self.aside = corpora[0].select(np.flatnonzero(masks[0])) if len(keys) else None
        self.kept = [
            examples.select(np.flatnonzero(~mask)) if mask.any() and not mask.all() else examples
            for examples, mask in zip(corpora, masks, strict=True)
        ]
        if self.aside is None:
            logger.warning("With under %d photos none is set aside, so search will not re-rank.", FEWEST_PHOTOS)
        else:
            logger.info("Set %d photos aside to weigh the scores on.", len(keys))
        if steps:
            self._fit_first(model)

    def _fit_first(self, model: Any) -> None:
        logger.info("Fitting the linear path.")
        self.pairs = PairFeatures.join([PairFeatures.read(model, self.collator, part) for part in self.kept])
        path, aside, self.start = model.linear_path, self.aside, None
        if "linear_path.text_bank" not in model.new_weights:
            self.start = {name: value.cpu().clone() for name, value in path.state_dict().items()}
        before = shortlist_recall(model, self.collator, aside) if self.start and aside else -1.0
        fit_linear_path(model, self.pairs, self.steps, self.start)
        if self.start and (aside is None or before >= shortlist_recall(model, self.collator, aside)):
            logger.info("Keeping the checkpoint's linear path: these pairs are not shown to improve it.")
            path.load_state_dict(self.start)
            self.steps = 0

    def finish(self, model: Any, with_encoder: bool) -> dict[str, float]:
        """The weights and the recalls on the photos set aside, which then join the linear path's final fit."""
        model.eval()
        if self.aside is None:
            return {}
        figures = calibrate(model, self.collator, self.aside, with_encoder)
        if self.steps:
            pairs = PairFeatures.join([self.pairs, PairFeatures.read(model, self.collator, self.aside)])
            fit_linear_path(model, pairs, self.steps, self.start)
        return {name if name.endswith("weight") else f"aside_{name}": value for name, value in figures.items()}


def fit_shortlist(
    model: PathLike,
    data: Any,
    output_dir: PathLike,
    *,
    regions: Any,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Save a copy of a pre-trained or retrieval checkpoint with a shortlist fitted to pairs, its weights untouched.

    The data arguments are those of `load_examples`. Returns the fitted weights, and recalls on the photos set aside.
    """
    require_other_file(output_dir, [model])
    check_output(Path(output_dir), overwrite, None)
    start = read_checkpoint(model)
    if start.config.task is None or "linear_steps" not in get_task(start.config.task).settings:
        raise UserError(f"{model} does not match texts to photos. Give a pre-trained or retrieval checkpoint.")
    examples = load_examples(start.config.task, as_tables(data, split, columns, role="train"), regions)
    config = copy.deepcopy(start.config)
    config.update(shortlist_fields(start.config, examples, {"linear_steps": LINEAR_STEPS}))
    fitted = start.build(get_task(examples.task).model_class, config).to(PartialState().device)
    collator = get_collator(examples.task, start.processor, fitted.config)
    require_negatives(examples, collator)
    shortlist = ShortlistFit(fitted, collator, [examples], LINEAR_STEPS)
    figures = shortlist.finish(fitted, with_encoder=bool(start.config.encoder_weight))
    if PartialState().is_main_process:
        start.processor.save_pretrained(output_dir)
        fitted.save_pretrained(output_dir)
        note = f"A shortlist for search was then fitted to {code(data_name(examples))}, and no other weight changed."
        derive_card(model, Path(output_dir), str(Path(output_dir).absolute()), note, keeps_results=False)
    PartialState().wait_for_everyone()
    return {"output_dir": str(output_dir)} | figures
