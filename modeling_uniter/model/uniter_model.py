"""The bare encoder, and the base class of every UNITER model."""

import copy
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput, add_end_docstrings, can_return_tuple, logging

from .adapting import save_in_full
from .addition import ENCODER, Pair
from .binding import takes_aligned_inputs
from .configuration_uniter import UniterConfig
from .embeddings import REGION_TYPE, UniterImageEmbeddings, UniterTextEmbeddings
from .encoder import UniterEncoder, UniterPooler
from .inputs import SHARED_ARGUMENTS, PhotoInputs, TextInputs, real_slots
from .layers import reaching
from .linear_path import SentenceEncoder
from .losses import IGNORED
from .mounting import freeze_additions, initialise_addition, mount, mounted, own_entries
from .packing import Embedded, packing_of

logger = logging.get_logger(__name__)

TYPE_TABLE = "uniter.embeddings.token_type_embeddings.weight"
WORD_TABLES = ("uniter.embeddings.word_embeddings.weight", "cls.predictions.bias")
Batch = Mapping[str, torch.Tensor]
Source = str | os.PathLike[str] | None


@dataclass
class UniterModelOutput(ModelOutput):
    """All in the padded layout, text slots before region slots, with zeros at padding."""

    last_hidden_state: torch.Tensor | None = None  # B,T+K,H
    pooler_output: torch.Tensor | None = None  # B,H
    text_hidden_state: torch.Tensor | None = None  # B,T,H
    region_hidden_state: torch.Tensor | None = None  # B,K,H
    hidden_states: tuple[torch.Tensor, ...] | None = None
    attentions: tuple[torch.Tensor, ...] | None = None


class HeadOutput(ModelOutput):
    """`Trainer`'s label smoothing keeps the labels from the model, and takes any `logits` for a softmax over classes.

    It tells the model nothing, so it is recognised as it reads them.
    """

    is_softmax: ClassVar[bool] = False

    def __getitem__(self, key: int | str | slice) -> Any:
        is_logits = key == "logits" and not torch.compiler.is_compiling()
        if is_logits and (reader := sys._getframe(1)).f_code.co_qualname == "LabelSmoother.__call__":
            labels = reader.f_locals["labels"]
            if not self.is_softmax or labels.is_floating_point() or labels.numel() != len(labels):
                raise ValueError(
                    "Trainer's `label_smoothing_factor` would replace this head's loss with one that does not fit it. "
                    "Leave it out. A head with labels to smooth obeys `model.config.label_smoothing`."
                )
        return super().__getitem__(key)


@dataclass
class UniterClassifierOutput(HeadOutput):
    """Each head's `forward` gives the shape of its `logits`."""

    loss: torch.Tensor | None = None
    logits: torch.Tensor | None = None
    hidden_states: tuple[torch.Tensor, ...] | None = None
    attentions: tuple[torch.Tensor, ...] | None = None


@dataclass
class UniterSoftmaxOutput(UniterClassifierOutput):
    """Of a head whose loss, for one class in each row, is the plain cross-entropy."""

    is_softmax = True


class UniterPreTrainedModel(PreTrainedModel):
    """The base class of every head, your own included.

    A head's `__init__` sets `self.uniter = UniterModel(self.config)` and its own layers, and ends with
    `self.post_init()`. Its `forward` takes `labels`, and returns `loss` and `logits`.

    Args:
        config: The model's configuration. A copy is kept if the head needs other token types or labels.
    """

    config: UniterConfig
    if TYPE_CHECKING:  # Transformers would evaluate this before the class exists
        uniter: "UniterModel"
    base_model_prefix = "uniter"
    input_modalities = ("image", "text")
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = False  # our losses are complete; Trainer must not expect them to use its item count
    _supports_sdpa = True
    _no_split_modules = ["UniterLayer"]
    _auto_class = "AutoModel"

    tasks: ClassVar[tuple[str, ...]] = ()
    # Token types that the head needs, and the pre-trained row that new ones start from.
    num_types: ClassVar[int] = 2
    new_type_source: ClassVar[int] = 0
    # The labels of a head that the paper fixes. It has them unless it is given others, and inherits no other task's.
    default_labels: ClassVar[tuple[str, ...]] = ()
    smooths_labels = False  # its loss obeys `config.label_smoothing`

    # Of the checkpoint that it was made from: the weights that it lacked, its folders, and what identifies it.
    new_weights: Sequence[str] = ()
    start_sources: Sequence[str] = ()
    start_digest: str | None = None
    start_sampled_digest: str | None = None
    start_weights_digest: str | None = None

    def __init__(self, config: UniterConfig) -> None:
        changes: dict[str, object] = {}
        # `from_pretrained` builds on the meta device and needs the stored shape; it grows the table after loading.
        if config.type_vocab_size < self.num_types and torch.get_default_device().type != "meta":
            changes["type_vocab_size"] = self.num_types
        is_given = config.has_labels and config.task in (None, "pretrain", "vcr-pretrain", *self.tasks)
        if (names := self.default_labels) and not is_given and (config.labels != names or config.problem_type):
            changes |= {"id2label": dict(enumerate(names)), "label2id": {name: names.index(name) for name in names}}
            changes["problem_type"] = None
        super().__init__(_changed(config, changes) if changes else config)

    def post_init(self) -> None:
        mount(self, self.config, (ENCODER,) if isinstance(self, UniterModel) else self.tasks)
        for addition in mounted(self.base_model):
            addition.is_fed = takes_aligned_inputs(type(self))
        super().post_init()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        initialise_addition(module)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "peft_config" and not self._tied_weights_keys:  # PEFT sets it just before it wraps the head
            frozen = [addition.name for addition in mounted(self) if addition.is_frozen]
            heads = [child for child, _ in self.named_children() if child not in ("uniter", *frozen)]
            regions = {"uniter.img_embeddings" for weight in self.new_weights if ".img_embeddings." in weight}
            for adapter in value.values() if self.base_model is not self else ():
                save_in_full(self, adapter, [*heads, *regions])

    @property
    def task(self) -> str | None:
        """The registry name of this head's task. The config may still name that of the checkpoint it started from."""
        return self.config.task if self.config.task in self.tasks else next(iter(self.tasks), None)

    def count_loss_terms(self, batch: Batch) -> int | None:
        """How many terms the loss averages over, or None if it is a sum. Splitting a batch exactly needs this."""
        labels = batch["labels"]
        return len(labels) if labels.is_floating_point() else int((labels != IGNORED).sum())

    def require_inputs(self, text: TextInputs, photo: PhotoInputs) -> None:
        """A head that is known to have been trained on words and regions refuses to answer from less."""
        config = self.config
        is_known = config.training_inputs or config.converted or (config.is_aligned and self.task != "classification")
        if not is_known or config.task not in self.tasks or torch.compiler.is_compiling():
            return
        ids, positions = text.input_ids, photo.region_positions
        lacking = {
            "input_ids": text.slots is None,
            "region_features": photo.region_features is None,
            "token_type_ids": text.token_type_ids is None and self._auto_class == "AutoModelForMultipleChoice",
            "attention_mask": text.attention_mask is None and ids is not None and config.pad_token_id in ids[..., -1],
            "region_mask": photo.region_mask is None and positions is not None and not positions.any(-1).all(),
        }
        if absent := [f"`{name}`" for name, is_lacking in lacking.items() if is_lacking]:
            raise ValueError(
                f"This model was trained with {' and '.join(absent)}, and would be wrong without. Its processor gives "
                f'all: `model(**processor(images=..., text=...))`, with `text=""` if it learnt from photos alone.'
            )

    def run_encoder(
        self,
        text: TextInputs,
        photo: PhotoInputs,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        wanted_states: torch.Tensor | bool = False,
    ) -> Any:
        """The encoder's output: by default, only `pooler_output`."""
        asked = {"output_attentions": output_attentions, "output_hidden_states": output_hidden_states}
        return self.uniter(**text._asdict(), **photo._asdict(), **asked, wanted_states=wanted_states, return_dict=True)

    def encode_pair(
        self,
        text: TextInputs,
        photo: PhotoInputs,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        wanted_states: torch.Tensor | bool = False,
    ) -> tuple[Any, Pair]:
        """The same, and what `amend` takes."""
        pair = self.uniter.join(Pair(text, photo, *self.uniter.embed(text, photo)))
        encoded = self.uniter.encode(pair.words, pair.regions, wanted_states, output_attentions, output_hidden_states)
        return encoded, pair._replace(pooled=encoded.pooler_output)

    def amend(self, logits: torch.Tensor, pair: Pair) -> torch.Tensor:
        """A head's logits, after whatever is mounted on it has had its say."""
        for addition in mounted(self):
            logits = addition.amend(logits, pair, self)
        return logits

    def with_idle(self, values: torch.Tensor, *modules: nn.Module) -> torch.Tensor:
        """`values`, through which modules that this step may not run get the gradient that DDP waits for."""
        is_needed = self.training and self.config.idle_gradients and torch.is_grad_enabled()
        return reaching(values, modules) if is_needed else values

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        rows = self.config.vocab_size
        table = super().resize_token_embeddings(*args, **kwargs)
        if self.config.vocab_size != rows:  # an adapter must bring them: its base has the earlier ones
            resized = (name for name, _ in self.named_parameters() if name in WORD_TABLES)
            self.new_weights = sorted({*self.new_weights, *resized})
        if SentenceEncoder.is_on(self):
            SentenceEncoder.on(self).resize_like(table)
        return table

    def start_head(self, missing: Collection[str]) -> None:
        """Derive weights that a checkpoint lacked from those that it had."""

    @classmethod
    def grown_type_table(cls, table: torch.Tensor, rows: int) -> torch.Tensor:
        return torch.cat([table, table[cls.new_type_source].expand(rows - len(table), -1)])

    @staticmethod
    def resolve_source(name: Source, options: dict[str, Any]) -> tuple[Source, dict[str, Any]]:
        """What `from_pretrained` is to load. Where the package is imported, it merges adapters here."""
        return name, options

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: Source, *args: Any, output_loading_info: bool = False, **kwargs: Any
    ) -> Any:
        """Also reads a BERT checkpoint, whose encoder has the same names under another prefix."""
        source, kwargs = cls.resolve_source(pretrained_model_name_or_path, kwargs)
        kwargs = {"key_mapping": {r"^bert\.": ""}} | kwargs
        model, info = super().from_pretrained(source, *args, output_loading_info=True, **kwargs)
        model.new_weights = sorted({*info["missing_keys"], *(name for name, *_ in info["mismatched_keys"])})
        model.start_head(model.new_weights)
        freeze_additions(model)
        table = model.base_model.embeddings.token_type_embeddings
        if (stored := model.config.type_vocab_size) < cls.num_types:
            table.weight = nn.Parameter(cls.grown_type_table(table.weight.detach(), cls.num_types))
            table.num_embeddings = model.config.type_vocab_size = cls.num_types
            logger.warning(f"Newly initialised: {TYPE_TABLE} grew from {stored} to {cls.num_types} rows.")
        return (model, info) if output_loading_info else model

    def stored_config(self) -> UniterConfig:
        """A copy of the config that is true of this model alone, and not of its start or of a head around it."""
        additions = own_entries(self, self.config, self.tasks)
        own: dict[str, object] = {
            "task": self.task,
            "architectures": [type(self).__name__],
            "additions": additions,
            "auto_map": {},
        }
        if self.config.task not in self.tasks:  # they say how another head was fed
            own["training_inputs"] = None
        return _changed(self.config, own | {"label_smoothing": 0.0, "label_offsets": None, "idle_gradients": True})

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        live, self.config = self.config, self.stored_config()
        # Transformers adds this class to the map, and `AutoModel` must work without the package too.
        self.config.auto_map = {"AutoModel": "uniter_model.UniterModel"}
        try:
            super().save_pretrained(*args, **({"save_original_format": False} | kwargs))
        finally:
            self.config = live


def _changed(config: UniterConfig, changes: Mapping[str, object]) -> UniterConfig:
    config = copy.deepcopy(config)
    config.update(dict(changes))
    return config


class UniterModel(UniterPreTrainedModel):
    """One Transformer over a sentence's words and a photo's regions. Either may be left out.

    Args:
        config: The model's sizes.
    """

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.embeddings = UniterTextEmbeddings(self.config)
        self.img_embeddings = UniterImageEmbeddings(self.config, config.region_feature_size)
        self.encoder = UniterEncoder(self.config)
        self.pooler = UniterPooler(self.config)
        self.post_init()

    def get_input_embeddings(self) -> nn.Embedding:
        return self.embeddings.word_embeddings

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.embeddings.word_embeddings = value

    @can_return_tuple
    @add_end_docstrings(SHARED_ARGUMENTS)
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
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        inputs_embeds: torch.Tensor | None = None,
        wanted_states: torch.Tensor | bool = True,
        text_features: torch.Tensor | None = None,
        region_classes: torch.Tensor | None = None,
    ) -> UniterModelOutput:
        """Encode words and regions together.

        Args:
            wanted_states: B,T+K, true at the slots whose last states will be read, or False if only `pooler_output`
                will be. The last layer then skips the others, which may come back as zeros.

        Example:
            >>> output = model(**processor(images="photo.jpg", text="a red bus"))
            >>> words, regions = output.text_hidden_state, output.region_hidden_state
        """
        text = TextInputs(input_ids, attention_mask, token_type_ids, inputs_embeds, text_features)
        photo = PhotoInputs(
            region_features, region_positions, region_mask, region_type_ids, masked_regions, region_classes
        )
        pair = self.join(Pair(text, photo, *self.embed(text, photo)))
        return self.encode(pair.words, pair.regions, wanted_states, output_attentions, output_hidden_states)

    def embed(self, text: TextInputs, photo: PhotoInputs) -> tuple[Embedded | None, Embedded | None]:
        """The first step of `forward`: the words and the regions, neither of which depends on the other."""
        words = None if text.slots is None else self.embeddings(text)
        if photo.region_features is None:
            return words, None
        types = self.embeddings.type_vectors(photo.region_type_ids, photo.real(), REGION_TYPE)
        return words, self.img_embeddings(photo, types)

    def join(self, pair: Pair) -> Pair:
        """The pair, after whatever is mounted on the encoder has had its say."""
        for addition in mounted(self):
            pair = addition.join(pair, self)
        return pair

    def encode(
        self,
        words: Embedded | None,
        regions: Embedded | None,
        wanted_states: torch.Tensor | bool = True,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
    ) -> UniterModelOutput:
        """The last step of `forward`."""
        if not (parts := [part for part in (words, regions) if part is not None]):
            raise ValueError("Give `input_ids`, `region_features` or both.")
        all_states = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        all_weights = self.config.output_attentions if output_attentions is None else output_attentions

        wanted = packing = packing_of(parts, keep_slots=all_weights)
        if wanted_states is not True and not all_states and not all_weights and self.config.num_hidden_layers:
            wanted = packing.part(None if wanted_states is False else real_slots(wanted_states, packing.real))
        idle = [self.pooler, self.img_embeddings, *mounted(self), *([self.embeddings] if words is None else [])]
        tokens = self.with_idle(packing.join(parts), *idle)
        states, hidden_states, attentions = self.encoder(tokens, packing, wanted, all_states, all_weights)
        pooled = self.pooler(wanted.first_tokens(states))
        if wanted_states is False:
            return UniterModelOutput(pooler_output=pooled, hidden_states=hidden_states, attentions=attentions)
        slots, text_slots = wanted.to_slots(states), 0 if words is None else words.real.shape[1]
        return UniterModelOutput(
            last_hidden_state=slots,
            pooler_output=pooled,
            text_hidden_state=None if words is None else slots[:, :text_slots],
            region_hidden_state=None if regions is None else slots[:, text_slots:],
            hidden_states=hidden_states,
            attentions=attentions,
        )
