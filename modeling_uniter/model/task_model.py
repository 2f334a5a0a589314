"""What the fine-tuning heads share: one `forward`, and the first step from a pre-trained checkpoint."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn
from transformers.utils import ModelOutput, can_return_tuple, logging

from .configuration_uniter import UniterConfig
from .uniter_model import UniterModel, UniterModelOutput, UniterPreTrainedModel, real_slots, word_slots

logger = logging.get_logger(__name__)

Inputs = dict[str, Any]
IGNORED = -100
PADDING_SCORE = -10000.0
TYPE_TABLE = "uniter.embeddings.token_type_embeddings.weight"


def two_layer_head(
    config: UniterConfig, inputs: int, hidden: int, outputs: int, activation: type[nn.Module] = nn.GELU
) -> nn.Sequential:
    norm = nn.LayerNorm(hidden, eps=config.layer_norm_eps)
    return nn.Sequential(nn.Linear(inputs, hidden), activation(), norm, nn.Linear(hidden, outputs))


def mean_or_zero(values: torch.Tensor) -> torch.Tensor:
    """The mean, except that nothing to learn from gives a loss of 0 instead of NaN."""
    return values.sum() / max(values.numel(), 1)


@dataclass
class UniterTaskOutput(ModelOutput):
    loss: torch.Tensor | None = None
    logits: torch.Tensor | None = None
    hidden_states: tuple[torch.Tensor, ...] | None = None
    attentions: tuple[torch.Tensor, ...] | None = None


class UniterTaskModel(UniterPreTrainedModel):
    """A head defines `add_head`, `score` and `task_loss`."""

    _auto_class = "AutoModelForSequenceClassification"
    # Token types that the task needs, and the pre-trained row that new ones start from.
    num_types: ClassVar[int] = 2
    new_type_source: ClassVar[int] = 0

    def __init__(self, config: UniterConfig) -> None:
        # `from_pretrained` builds on the meta device and needs the stored shape; it grows the table after loading.
        if config.type_vocab_size < self.num_types and torch.get_default_device().type != "meta":
            config = copy.deepcopy(config)
            config.type_vocab_size = self.num_types
        super().__init__(config)
        self.uniter = UniterModel(config)
        self.add_head(config)
        self.post_init()

    def add_head(self, config: UniterConfig) -> None:
        raise NotImplementedError

    def score(self, inputs: Inputs) -> tuple[torch.Tensor, UniterModelOutput]:
        raise NotImplementedError

    def task_loss(self, logits: torch.Tensor, labels: torch.Tensor, inputs: Inputs) -> torch.Tensor:
        raise NotImplementedError

    def count_loss_terms(self, batch: Mapping[str, Any]) -> int | None:
        """How many terms the loss averages over, or None if it is a sum. Splitting a batch exactly needs this."""
        return len(batch["labels"])

    def start_head(self, missing: Collection[str]) -> None:
        """Derive weights that a checkpoint lacked from those that it had."""

    @classmethod
    def from_pretrained(cls, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        model, info = super().from_pretrained(*args, output_loading_info=True, **kwargs)
        model.start_head(info["missing_keys"])
        table = model.uniter.embeddings.token_type_embeddings
        if (stored := model.config.type_vocab_size) < cls.num_types:
            table.weight = nn.Parameter(cls.grown_type_table(table.weight.detach(), cls.num_types))
            table.num_embeddings = model.config.type_vocab_size = cls.num_types
            logger.warning(f"Newly initialised: {TYPE_TABLE} grew from {stored} to {cls.num_types} rows.")
        return (model, info) if output_loading_info else model

    @classmethod
    def grown_type_table(cls, table: torch.Tensor, rows: int) -> torch.Tensor:
        return torch.cat([table, table[cls.new_type_source].expand(rows - len(table), -1)])

    @can_return_tuple
    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        token_type_ids: torch.Tensor | None = None,
        region_features: torch.Tensor | None = None,
        region_positions: torch.Tensor | None = None,
        region_mask: torch.Tensor | None = None,
        region_type_ids: torch.Tensor | None = None,
        masked_regions: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        inputs_embeds: torch.Tensor | None = None,
    ) -> UniterTaskOutput:
        """The inputs of `UniterModel`, and the `labels` that the class describes."""
        inputs = {
            "input_ids": input_ids,
            "inputs_embeds": inputs_embeds,
            "attention_mask": attention_mask,
            "token_type_ids": token_type_ids,
            "region_features": region_features,
            "region_positions": region_positions,
            "region_mask": region_mask,
            "region_type_ids": region_type_ids,
            "masked_regions": masked_regions,
        }
        given = {name: value for name, value in inputs.items() if value is not None}
        return self.run(given, labels, output_attentions=output_attentions, output_hidden_states=output_hidden_states)

    def run(self, inputs: Inputs, labels: torch.Tensor | None, **outputs_wanted: bool | None) -> UniterTaskOutput:
        logits, encoded = self.score(inputs | outputs_wanted | {"return_dict": True})
        loss = None if labels is None else self.task_loss(logits.float(), labels, inputs)
        return UniterTaskOutput(loss, logits, encoded.hidden_states, encoded.attentions)


def words_in(inputs: Mapping[str, Any], dimensions: int = 2) -> torch.Tensor:
    """True at the real tokens of a head's text, which must have this many dimensions."""
    words = word_slots(inputs.get("input_ids"), inputs.get("inputs_embeds"))
    if words is None or words.ndim != dimensions:
        raise ValueError(f"This head needs `input_ids` of shape (batch, {'choices, ' * (dimensions - 2)}tokens).")
    return real_slots(inputs.get("attention_mask"), words, dimensions)


def is_text_input(name: str) -> bool:
    return name in ("input_ids", "inputs_embeds", "attention_mask", "token_type_ids")


def is_region_input(name: str) -> bool:
    return "region" in name
