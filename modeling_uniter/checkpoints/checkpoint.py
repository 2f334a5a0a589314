"""Weights under UNITER's names, before any head is chosen, and their identity."""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cached_property

import torch

from ..model.configuration_uniter import UniterConfig
from ..model.transfer import SENTENCES, transfer_weights
from ..model.uniter_model import UniterModel, UniterPreTrainedModel
from ..processing.extractor_base import without_places
from ..processing.processing_uniter import UniterProcessor
from ..runtime.identity import digest, weights_digest
from ..tasks.registry import get_task
from .quiet import reading

State = dict[str, torch.Tensor]
ModelClass = type[UniterPreTrainedModel]

ENCODER = "uniter."
LABEL_FREE = (ENCODER, SENTENCES, "linear_path.", "answer_score.", "match_score.", "pointing_score.")
# These tell how a checkpoint was saved, and not what it computes.
_BOOKKEEPING = ("_name_or_path", "transformers_version", "format_version", "auto_map", "architectures", "dtype")


@dataclass
class Checkpoint:
    name: str
    config: UniterConfig
    state: State
    processor: UniterProcessor
    bases: tuple[str, ...] = ()  # what an adapter was merged into
    read_as: UniterPreTrainedModel | None = field(default=None, init=False, repr=False)  # it shares `state`'s tensors

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.name, *self.bases)

    def build(self, model_class: ModelClass, config: UniterConfig) -> UniterPreTrainedModel:
        """A model that holds what fits. `new_weights` names the rest, and the digests identify this checkpoint."""
        model = model_class(config)
        same_labels = model.config.id2label == self.config.id2label
        if config.is_aligned and config.task == self.config.task == "vqa":  # its answers may have been added to
            same_labels = all(
                a.casefold() == b.casefold() for a, b in zip(config.labels, self.config.labels, strict=False)
            )
        state = {name: value for name, value in self.state.items() if same_labels or name.startswith(LABEL_FREE)}
        model.new_weights = transfer_weights(state, model)
        model.start_classes = {name: value for name, value in state.items() if ".grounding.classes." in name}
        self.identify(model)
        return model

    def ready(self, model_class: ModelClass) -> UniterPreTrainedModel:
        """A model that takes over the tensors: none is drawn, copied or hashed. Only `build` mends an encoder."""
        if (model := self.read_as) is None or type(model) is not model_class:
            with reading(self.name):
                model = model_class.from_pretrained(
                    None, config=self.config, state_dict=self.state, dtype=torch.float32, ignore_mismatched_sizes=True
                )
        is_whole = not any(name.startswith((ENCODER, SENTENCES)) for name in model.new_weights)
        if not is_whole or model.config.type_vocab_size != self.config.type_vocab_size:
            return self.build(model_class, self.config)
        model.name_or_path = self.name
        return model

    def identify(self, model: UniterPreTrainedModel) -> None:
        """Note what a run or an adapter records of the model that it starts from, or learns from."""
        model.name_or_path, model.start_sources = self.name, self.sources
        model.start_digest, model.start_sampled_digest = self.digest(), self.sampled_digest()
        model.start_weights_digest = self.weights_digest

    def whole(self) -> UniterPreTrainedModel:
        """The model that the weights were saved from."""
        if self.config.task is not None:
            return self.build(get_task(self.config.task).model_class, self.config)
        model = UniterModel(self.config)
        state = {name.removeprefix(ENCODER): value for name, value in self.state.items()}
        model.new_weights = transfer_weights(state, model)
        return model

    @cached_property
    def weights_digest(self) -> str:
        return weights_digest(self.state)

    def digest(self) -> str:
        """Of all that shapes its results. Defaults are left out, so that a new config field changes no digest."""
        ignored, tokenizer = UniterConfig().to_dict(), self.processor.tokenizer
        stated = self.config.to_dict().items()
        config = {name: value for name, value in stated if name not in _BOOKKEEPING and value != ignored.get(name)}
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else tokenizer.get_vocab()
        parts = [config, rules | {"padding": None, "truncation": None}, without_places(self.processor.extractor or {})]
        return digest(self.weights_digest, json.dumps(parts, sort_keys=True, default=str))

    def sampled_digest(self) -> str:
        """What adapters and runs of format 1 recorded: the first values of some of the encoder's weights."""
        content = hashlib.sha256()
        for name in sorted(self.state):
            if name.startswith("uniter.encoder.") and name.endswith(("LayerNorm.weight", "query.weight")):
                content.update(self.state[name].flatten()[:4096].float().numpy().tobytes())
        return content.hexdigest()[:16]
