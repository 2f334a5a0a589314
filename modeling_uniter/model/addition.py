"""What every addition to the paper's model is: a module that `mounting` puts on a head, by an entry of the config."""

from collections.abc import Collection
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import nn

from .configuration_uniter import UniterConfig
from .inputs import PhotoInputs, TextInputs
from .packing import Embedded

ENCODER = "encoder"  # in place of a task, for an addition that goes on the encoder and so under every head


class Pair(NamedTuple):
    """What a head was given, and the vectors that the encoder made of it."""

    text: TextInputs
    photo: PhotoInputs
    words: Embedded | None = None
    regions: Embedded | None = None
    found: Any = None  # what an addition on the encoder leaves for those on the head
    pooled: torch.Tensor | None = None


class Addition(nn.Module):
    name: ClassVar[str]  # its attribute on the model, and so the first part of its weights' names
    entry: ClassVar[str]  # its key in `config.additions`
    tasks: ClassVar[tuple[str, ...]]  # of the heads that it goes on
    is_frozen: ClassVar[bool] = True  # it is fitted before training, and no loss reaches it afterwards
    frozen_parts: ClassVar[tuple[str, ...]] = ()  # or only these are
    is_fed = True  # the head around it passes on the inputs that the paper's model lacks

    def __init__(self, config: UniterConfig) -> None:
        super().__init__()

    @classmethod
    def suits(cls, config: UniterConfig, tasks: Collection[str]) -> bool:
        return cls.entry in config.entries and any(task in cls.tasks for task in tasks)

    @classmethod
    def is_on(cls, model: nn.Module) -> bool:
        return hasattr(model, cls.name)

    @classmethod
    def on(cls, model: nn.Module) -> Self:
        return getattr(model, cls.name)

    def join(self, pair: Pair, model: nn.Module) -> Pair:
        """The encoder's words and regions before its first layer, with this addition's say."""
        return pair

    def amend(self, logits: torch.Tensor, pair: Pair, model: nn.Module) -> torch.Tensor:
        """The head's logits, with this addition's say."""
        return logits

    def amend_words(
        self, logits: torch.Tensor, states: torch.Tensor, rows: torch.Tensor, pair: Pair, model: nn.Module
    ) -> torch.Tensor:
        """The same for masked words, each with its last state and its row of the batch."""
        return logits
