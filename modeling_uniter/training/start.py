"""Which model a run starts from when it names none, and the recipe that suits its start."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.loading import read_checkpoint
from ..checkpoints.starter import SHARED_SPACE, TEXT_MODEL, located, shared_space, suits_starter, versioned
from ..data.extraction import extractor_for
from ..fitting.starting import FITTED_SETTINGS
from ..inference.inputs import RegionsLike, open_regions
from ..processing.extractor_base import Extractor, Settings, require_same_extractor
from ..runtime.errors import UserError
from .plan import RunPlan


def choose_start(
    plans: Callable[[int], RunPlan], regions: RegionsLike, extractor: str | Extractor | None, store: Path, version: int
) -> tuple[RunPlan, Checkpoint]:
    """`plans` gives the run's plan for a start that descends from a version of the starter or, for 0, from none."""
    plain, aligned = plans(0), plans(version)
    model = plain.options.get("model")
    if model is None:
        # The paper's recipes, and the additions for other features, start from the text model.
        is_wanted = "model" in aligned.options and not any(map(aligned.options.get, (*FITTED_SETTINGS, "grounding")))
        regions = regions or next((entry.get("regions") for entry in plain.data_sets("corpora")), None)
        is_suited = is_wanted and suits_starter(_extractor_settings(regions, extractor, store))
        model = aligned.options["model"] if is_suited else TEXT_MODEL
    if "tokenizer" in plain.options and plain.options.get("lora"):
        raise UserError("An adapter keeps its base's words, so --tokenizer does not go with --lora.")
    start = read_checkpoint(
        located(versioned(model, version), plain.task),
        plain.options.get("model_config"),
        plain.options.get("tokenizer"),
    )
    return plans(2 if start.config.is_grounded else 1) if start.config.is_aligned else plain, start


def extractor_of(start: Checkpoint, given: str | Extractor | None, store: Path, use_cpu: bool) -> Extractor:
    """For a run's photos. The starter's descendants adapt to any detector."""
    processor, device = start.processor, "cpu" if use_cpu else None
    if given is None and processor.extractor is not None:
        return processor.get_extractor(device)
    chosen = extractor_for(store, given, device=device)
    needed = shared_space(processor.extractor) if start.config.is_aligned else processor.extractor
    require_same_extractor(needed, chosen.settings, start.name, "this run")
    return replace(chosen, device=device) if device and chosen.device != device else chosen


def _extractor_settings(regions: RegionsLike, extractor: str | Extractor | None, store: Path) -> Settings | None:
    source = open_regions(regions)
    if source is None:
        return extractor_for(store, extractor).settings
    return SHARED_SPACE if source.without_photos else source.extractor
