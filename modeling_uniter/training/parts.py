"""A run's examples: read, tied to their regions, and divided into training and validation."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from ..data.examples import Examples, TrainingInputs, for_training
from ..data.splits import SplitPlan
from ..data.store import RegionSource, require_same_features
from ..data.table_photos import Photos, extract_named, with_stored_regions, without_photos
from ..inference.inputs import Answers, RegionsLike, is_selected, open_regions, read_examples, with_databases
from ..original.region_records import Selection
from ..processing.extractor_base import Extractor
from ..runtime.errors import UserError
from ..runtime.identity import digest
from ..tasks.registry import get_task


@dataclass
class TrainingData:
    corpora: list[Examples]
    validation: dict[str, Examples]
    identity: dict[str, object]
    training_inputs: dict[str, object]


def read_training_data(
    task: str,
    plan: SplitPlan,
    *,
    images: Photos | None,
    store: Path,
    make_extractor: Callable[[], Extractor],
    selection: Selection | None,
    answers: Answers,
) -> TrainingData:
    """The photos of data sets that have no regions are extracted into `store`."""
    entry, data_sets = get_task(task), [*plan.corpora, *plan.validation]
    if images and all(data.regions is not None for data in data_sets):
        raise UserError("Give --regions or --images, not both.")
    tables = [with_databases(task, data.tables, answers) for data in data_sets]
    count, parts = len(plan.corpora), list[Examples]()
    for own in tables[:count]:
        own[:] = own if plan.released else [for_training(table, entry.columns) for table in own]
        parts.append(read_examples(task, own))
    fed = TrainingInputs.used_by(parts)
    for own in tables[count:]:
        own[:] = own if plan.released else [fed.reading(table, entry.columns) for table in own]
        parts.append(read_examples(task, own))
    for examples in parts:
        entry.require_targets(examples)
        if not plan.released:
            fed.require_text(examples)

    if bare := [place for place, data in enumerate(data_sets) if data.regions is None]:
        theirs = [table for place in bare for table in tables[place]]
        found, report = extract_named(
            [parts[place] for place in bare], theirs, entry.columns, images, store, make_extractor, shared=True
        )
        for place, examples in zip(bare, found, strict=True):
            parts[place] = without_photos(examples, report.skipped)
    opened: dict[int, RegionSource | None] = {}

    def source(named: RegionsLike) -> RegionSource | None:
        if id(named) not in opened:
            opened[id(named)] = open_regions(named, selection)
        return opened[id(named)]

    for place, data in enumerate(data_sets):
        regions = source(store if data.regions is None else data.regions)
        tie = Examples.with_regions if data.regions is None else with_stored_regions
        parts[place] = tie(parts[place], regions, source(data.extra_regions))
        require_same_features(parts[0].regions, parts[place].regions)

    corpora, validation = plan.divide(parts)
    names = [data.name or f"set{place}" for place, data in enumerate(plan.validation or plan.corpora, 1)]
    digests = [(_identity(examples, plan.released), data) for examples, data in zip(parts, data_sets, strict=True)]
    identity: dict[str, object] = {
        "the training data": [(content, data.mix, data.ratio) for content, data in digests[:count]],
        "the validation data": [(content, data.name) for content, data in digests[count:]],
    }
    boxes = asdict(selection) if selection and is_selected(parts[0].regions) else None
    fed = TrainingInputs.used_by(parts[:count], boxes)
    return TrainingData(corpora, dict(zip(names, validation, strict=False)), identity, fed.to_dict())


def _identity(examples: Examples, released: bool) -> str:
    """`Examples.digest` does not see inside an image database."""
    needs_more = is_selected(examples.regions) and not released
    return digest(examples.digest(), examples.photo_hashes) if needs_more else examples.digest()
