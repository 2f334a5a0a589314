"""The one way in which additions get onto a model, and off it."""

from collections.abc import Collection
from itertools import chain

from torch import nn
from transformers import initialization
from transformers.utils import logging

from .addition import ENCODER, Addition
from .aligned_scores import AnswerScore, AnswerVectors, LabelScore, MatchScore, PointingScore
from .answer_matcher import AnswerMatcher
from .binding import Binding
from .configuration_uniter import UniterConfig
from .grounded_scores import Answering, Naming, Pointing, Truth
from .grounding import Grounding, Perception
from .layers import Standardiser
from .linear_path import LinearPath, ScoreWeights, SentenceEncoder
from .reading import Classes, Vocabulary
from .vqa_shortcut import VqaShortcut

logger = logging.get_logger(__name__)

ADDITIONS: tuple[type[Addition], ...] = (
    *(Grounding, Truth, Naming, Pointing, Answering),
    *(Binding, MatchScore, PointingScore, AnswerVectors, AnswerScore, LabelScore),
    *(VqaShortcut, SentenceEncoder, LinearPath, AnswerMatcher, ScoreWeights),
)


def mount(model: nn.Module, config: UniterConfig, tasks: Collection[str]) -> None:
    """Give a head of these tasks whichever of the config's additions suit it."""
    for kind in ADDITIONS:
        if kind.suits(config, tasks) and not kind.is_on(model):
            model.add_module(kind.name, kind(config))
    if "vqa" in tasks and AnswerMatcher.entry in config.entries and not AnswerMatcher.is_on(model):
        logger.warning("Leaving the answer matcher behind: it was fitted to other answers.")
    freeze_additions(model)


def mounted(model: nn.Module) -> list[Addition]:
    return [kind.on(model) for kind in ADDITIONS if kind.is_on(model)]


def own_entries(model: nn.Module, config: UniterConfig, tasks: Collection[str]) -> dict[str, object]:
    """The entries that give this model again. The config may also have those of the checkpoint it started from."""
    names = {kind.entry for kind in ADDITIONS if kind.is_on(model) or kind.suits(config, {*tasks, ENCODER})}
    entries = {name: entry for name, entry in config.entries.items() if name in names}
    if config.is_grounded:
        entries["aligned"] = config.entries["aligned"]
    if AnswerMatcher.is_on(model):  # its answers may have been renamed since it was mounted
        entries[AnswerMatcher.entry] = {"answers": config.labels_checksum}
    return entries


def freeze_additions(model: nn.Module) -> None:
    for addition in mounted(model):
        if addition.is_frozen:
            addition.requires_grad_(False)
        for part in addition.frozen_parts:
            addition.get_submodule(part).requires_grad_(False)


def initialise_addition(module: nn.Module) -> None:
    """The parameters that are in no layer that Transformers knows."""
    if isinstance(module, Binding):
        initialization.normal_(module.classes)
    elif isinstance(module, Standardiser | Addition | Classes | Vocabulary | Perception):
        for name, parameter in chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False)):
            initialization.constant_(parameter, float(name == "weight"))
