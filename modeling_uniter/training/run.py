"""`uniter train` as a function."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..checkpoints.publishing import push_to_hub
from ..checkpoints.starter import VERSION
from ..data.extraction import extract_regions
from ..data.splits import SplitPlan
from ..data.table_photos import Photos
from ..data.tables import TableSource
from ..inference.inputs import RegionsLike, open_regions
from ..processing.extractor_base import Extractor
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..runtime.processes import on_main
from ..sentences.describing import describe_regions
from ..tasks.pretrain import PreTraining
from .finishing import Result
from .plan import RunPlan
from .preparing import Run
from .run_folder import took_the_first_starter
from .seeds import checked_seeds, train_each_seed
from .start import choose_start, extractor_of
from .uploads import repository_of

logger = logging.getLogger(__name__)


def train_model(
    task: str,
    train: TableSource | None = None,
    *,
    output_dir: PathLike,
    validation: TableSource | None = None,
    validation_fraction: float | None = None,
    regions: RegionsLike = None,
    extra_regions: RegionsLike = None,
    images: Photos | None = None,
    extractor: str | Extractor | None = None,
    train_split: str | None = None,
    validation_split: str | None = None,
    allow_overlap: bool = False,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    list_separator: str | None = None,
    recipe: PathLike | Mapping[str, object] | None = None,
    remap: Mapping[str, str] | None = None,
    original_gpus: int | None = None,
    overwrite: bool = False,
    seeds: Sequence[int] | None = None,
    **options: object,
) -> Result:
    """Train, save the model, and return the training and validation figures.

    Calling it again goes on from the last saved state or, if the run is finished, returns its figures.

    Args:
        task: The task's name.
        train: A table or a list of them. Where it has a `split` column, its training and validation rows are used.
            Without one, pre-training takes the rule-made statements of `describe_regions`.
        output_dir: The run's folder. Nothing in it is replaced that a run did not write.
        validation: Other tables to validate on. The run ends with the weights that did best on them.
        validation_fraction: Or the share of the training photos to validate on.
        regions: A store or its path, a list of them, or a dictionary of `Regions`.
        extra_regions: A second store, whose regions follow each photo's own.
        images: In place of `regions`, photos to extract into `output_dir/regions`.
        extractor: For `images`; by default the starting model's.
        train_split: The split of `train` to train on, or "all".
        validation_split: The split of `validation`, or else of `train`, to validate on.
        allow_overlap: Validate on photos that are trained on too.
        columns: Our column names to the tables', such as `{"text": "caption"}`.
        encoding: Of text tables; UTF-8 by default.
        list_separator: What separates the items of a list that a cell holds.
        recipe: A recipe's name, file or options.
        remap: The folders of one of the original's JSON configs, to yours.
        original_gpus: That config's GPU count, if its name does not give it.
        overwrite: Replace another run in `output_dir`.
        seeds: Train once with each, into `output_dir/seed-N`. The result has each one's figures under `seeds`, and
            their `mean` and `std`.
        options: They beat the recipe's: `model`, `tokenizer`, `teacher`, `lora`, `lora_rank`, the task's settings, and
            the fields of `UniterTrainingArguments`.
    """
    if seeds is not None:
        given: dict[str, Any] = {
            name: list(value) if isinstance(value, Iterator) else value for name, value in locals().items()
        }
        if options.get("push_to_hub") or Path(str(options.get("resume_from_checkpoint"))).is_dir():
            raise UserError("--push-to-hub, and a state to resume from, are for one run. Leave them out with --seeds.")
        given = given.pop("options") | given | {"seeds": None}
        return train_each_seed(partial(train_model, **given), checked_seeds(seeds, options), Path(output_dir))
    plans = partial(RunPlan.of, task, recipe, remap, original_gpus, options)
    if regions is not None and (images or extractor):
        raise UserError("Give --regions, or --images with an extractor, not both.")
    version = 1 if took_the_first_starter(Path(output_dir), overwrite) else VERSION
    plan, start = choose_start(plans, regions, extractor, Path(output_dir, "regions"), version)
    args = plan.arguments(output_dir)
    if train is None and task == PreTraining.name and (regions or images) and not plan.data_sets("corpora"):
        if images:
            extractor = extractor_of(start, extractor, Path(output_dir, "regions"), args.use_cpu)
            regions, images = extract_regions(images, Path(output_dir, "regions"), extractor, shared=True), None
        describe_regions(open_regions(regions), described := Path(output_dir, "described"), seed=args.seed)
        train = described / "pretrain.jsonl"
    splits = partial(
        SplitPlan.of,
        train,
        validation,
        train_split=train_split,
        validation_split=validation_split,
        validation_fraction=validation_fraction,
        allow_overlap=allow_overlap,
        corpora=plan.data_sets("corpora"),
        validation_sets=plan.data_sets("validation_sets"),
        columns=columns,
        encoding=encoding,
        list_separator=list_separator,
        regions=regions,
        extra_regions=extra_regions,
    )
    run = Run(plan, start, args, splits, overwrite, images, extractor, encoding)
    del start  # its weights would stay in memory for the whole run
    if result := run.recognise():
        logger.info("%s already holds this run, finished. To train it again, add --overwrite.", output_dir)
        if args.push_to_hub:
            hub = {"private": args.hub_private_repo, "revision": args.hub_revision, "token": args.hub_token}
            on_main(lambda: push_to_hub(output_dir, repository_of(args).name, **hub))
        return result
    return run.train()
