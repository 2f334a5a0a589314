"""`uniter shortlist` as a function."""

import copy
from collections.abc import Mapping
from pathlib import Path

from accelerate import PartialState

from ..checkpoints.cards import code, derive_card
from ..checkpoints.loading import read_checkpoint
from ..data.tables import TableSource, as_tables
from ..fitting.starting import build_fitted
from ..inference.inputs import RegionsLike, load_examples
from ..processing.extractor_base import require_same_extractor
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..runtime.processes import on_main
from ..tasks.objective import MatchingCollator
from ..tasks.registry import get_task
from .reporting import data_name
from .run_folder import checkpoint_folder, install_model, require_room

SETTINGS = {"linear_steps": 200}


def fit_shortlist(
    model: PathLike,
    data: TableSource,
    output_dir: PathLike,
    *,
    regions: RegionsLike,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    overwrite: bool = False,
) -> dict[str, str]:
    """Save a copy of a checkpoint with a shortlist fitted to pairs, and its own weights untouched.

    Args:
        model: A pre-trained or retrieval checkpoint.
        data, regions, split, columns, encoding: As for `load_examples`.
        output_dir: Where the copy goes.
        overwrite: Replace a model that an earlier command saved there.
    """
    start = read_checkpoint(model)
    if start.config.task is None or "linear_steps" not in get_task(start.config.task).settings:
        raise UserError(f"{model} does not match texts to photos. Give a pre-trained or retrieval checkpoint.")
    folder = on_main(lambda: checkpoint_folder(output_dir, start.sources))
    on_main(lambda: require_room(folder, overwrite))
    examples = load_examples(start.config.task, as_tables(data, split, columns, "train", encoding), regions)
    require_same_extractor(start.processor.extractor, examples.regions.extractor, start.name, examples.regions.name)
    collator = MatchingCollator(start.processor, start.config)
    collator.check_once(examples)
    collator.require_negatives(examples)
    config, device = copy.deepcopy(start.config), PartialState().device
    fitted = build_fitted(start, config, start.processor, [examples], SETTINGS, device).eval()

    def save() -> None:
        with folder.draft() as draft:
            start.processor.save_pretrained(draft)
            fitted.save_pretrained(draft)
            note = f"A shortlist for search was then fitted to {code(data_name(examples))}; no other weight changed."
            derive_card(model, draft, str(Path(output_dir).absolute()), note, keeps_results=False)
            install_model(folder, draft)

    on_main(save)
    return {"output_dir": str(output_dir)}
