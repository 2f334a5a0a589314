"""UNITER as in the paper, from top to bottom: embeddings, encoder, pre-training, and a head for each task."""

import copy
import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, cast

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer, PreTrainedModel, initialization
from transformers.activations import ACT2FN
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import ModelOutput, add_end_docstrings, can_return_tuple, logging

from .additions import (
    ENCODER,
    Pair,
    Part,
    carry_code,
    freeze_additions,
    mount,
    mounted,
    own_entries,
    save_in_full,
    takes_aligned_inputs,
    without_autocast,
)
from .configuration_uniter import UNNAMED_LABELS, UniterConfig
from .packing import (
    SHARED_ARGUMENTS,
    Embedded,
    Packing,
    PhotoInputs,
    TextInputs,
    attend_unpadded,
    packing_of,
    real_slots,
    tokens_of,
)
from .transport import word_region_alignment

logger = logging.get_logger(__name__)

POSITION_SIZE, REGION_TYPE = 7, 1
TYPE_TABLE = "uniter.embeddings.token_type_embeddings.weight"
WORD_TABLES = ("uniter.embeddings.word_embeddings.weight", "cls.predictions.bias")

REGION_OBJECTIVES = ("mrfr", "mrc", "mrc_kl")
OBJECTIVES = ("itm", "mlm", *REGION_OBJECTIVES, "itc")
ENTAILMENT_LABELS = ("contradiction", "entailment", "neutral")
IGNORED = -100
PADDING_SCORE = -10000.0
CONTRASTIVE_TEMPERATURE = 0.05

LEVELS = 2**16  # one 64-bit draw decides four values, so dropout's rate is rounded to this many levels
LARGE_ACTIVATION = 1 << 21  # values; for fewer, recomputing costs more than the memory is worth
MINING_ROWS = 400  # pairs scored at once in the search for hard negatives

Batch = Mapping[str, torch.Tensor]
Source = str | os.PathLike[str] | None
StatesAndWeights = tuple[torch.Tensor, torch.Tensor | None]
Asked = tuple[bool | None, bool | None]  # `output_attentions` and `output_hidden_states`


def drop_out(values: torch.Tensor, rate: float, residual: torch.Tensor | None = None) -> torch.Tensor:
    """Dropout plus `residual`. On a CPU, PyTorch's own draws a number for each value and keeps a float mask."""
    dropped = round(rate * LEVELS)
    if not 0 < dropped < LEVELS or values.device.type != "cpu" or torch.compiler.is_compiling():
        values = nn.functional.dropout(values, rate) if rate else values
        return values if residual is None else values + residual
    draws = torch.empty((values.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    kept = draws.view(torch.int16)[: values.numel()].view(values.shape).ge(dropped - LEVELS // 2).view(torch.uint8)
    start = values.new_zeros(()) if residual is None else residual
    return torch.addcmul(start, values, kept, value=LEVELS / (LEVELS - dropped))


class Dropout(nn.Dropout):
    def forward(self, values: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        return drop_out(values, self.p if self.training else 0.0, residual)


class UniterTextEmbeddings(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.config = config
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size, padding_idx=config.pad_token_id)
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.token_type_embeddings = nn.Embedding(config.type_vocab_size, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.dropout = Dropout(config.hidden_dropout_prob)

    def forward(self, text: TextInputs) -> Embedded:
        real, words = text.real(), text.inputs_embeds
        if text.input_ids is not None:
            ids = text.input_ids * real  # B,T, as tools that hook the word table expect
            _require_below(ids, self.config.vocab_size, "Token id", "Use the tokenizer saved with this checkpoint.")
            words = self.word_embeddings(ids)
        assert words is not None
        positions = tokens_of((real.long().cumsum(1) - 1).clamp(min=0), real)
        _require_below(positions, self.config.max_position_embeddings, "Text position", "Truncate the text.")
        types = self.type_vectors(text.token_type_ids, real, 0)
        total = tokens_of(words, real) + self.position_embeddings(positions) + types
        return Embedded(self.dropout(self.LayerNorm(total)), real, words)

    def type_vectors(self, types: torch.Tensor | None, real: torch.Tensor, default: int) -> torch.Tensor:
        """Words and regions share one table of types."""
        type_ids = tokens_of(torch.full_like(real, default, dtype=torch.long) if types is None else types, real)
        _require_below(type_ids, self.config.type_vocab_size, "Token type", "Raise `type_vocab_size`.")
        return self.token_type_embeddings(type_ids)


class UniterImageEmbeddings(nn.Module):
    def __init__(self, config: UniterConfig, feature_size: int) -> None:
        super().__init__()
        self.feature_size = feature_size
        self.img_linear = nn.Linear(feature_size, config.hidden_size)
        self.img_layer_norm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.pos_linear = nn.Linear(POSITION_SIZE, config.hidden_size)
        self.pos_layer_norm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        # Row 1 stands in for a masked feature. Row 0 is never read; it keeps the original's shape.
        self.mask_embedding = nn.Embedding(2, feature_size, padding_idx=0)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.dropout = Dropout(config.hidden_dropout_prob)

    def forward(self, photo: PhotoInputs, type_vectors: torch.Tensor) -> Embedded:
        features, positions, real = photo.region_features, photo.region_positions, photo.real()
        assert features is not None
        if features.ndim != 3 or features.shape[2] != self.feature_size:
            raise ValueError(
                f"`region_features` must have shape (batch, regions, {self.feature_size}), not "
                f"{tuple(features.shape)}. Use the extractor that this model was trained with."
            )
        if positions is None or positions.shape != (*real.shape, POSITION_SIZE):
            raise ValueError(f"`region_positions` of shape {(*real.shape, POSITION_SIZE)} must come with the features.")
        features, positions = (tokens_of(values, real).to(type_vectors.dtype) for values in (features, positions))
        if photo.masked_regions is not None:
            stand_in = self.mask_embedding(real.new_ones(1, dtype=torch.long))
            features = torch.where(tokens_of(photo.masked_regions, real).bool()[..., None], stand_in, features)
        appearance = self.img_layer_norm(self.img_linear(features))
        place = self.pos_layer_norm(self.pos_linear(positions))
        return Embedded(self.dropout(self.LayerNorm(appearance + place + type_vectors)), real)


def _require_below(indices: torch.Tensor, limit: int, what: str, remedy: str) -> None:
    # An embedding's own error names nothing on CPU, and ends the process on GPU.
    if not torch.compiler.is_compiling() and (outside := (indices < 0) | (indices >= limit)).any():
        raise ValueError(f"{what} {int(indices[outside][0])} is outside the model's range 0–{limit - 1}. {remedy}")


def eager_attention_forward(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float,
    dropout: float = 0.0,
    real_queries: torch.Tensor | None = None,
    **kwargs: object,
) -> StatesAndWeights:
    scores = query @ key.contiguous().transpose(2, 3) * scaling  # a transposing copy is several times as slow
    weights = drop_out((scores if attention_mask is None else scores + attention_mask).softmax(-1), dropout)
    if real_queries is not None:
        weights = weights * real_queries[:, None, :, None]
    return (weights @ value).transpose(1, 2), weights


class UniterSelfAttention(nn.Module):
    is_causal = False  # SDPA would otherwise turn causal on batches without padding

    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.config = config
        self.head_size = config.hidden_size // config.num_attention_heads
        self.query = nn.Linear(config.hidden_size, config.hidden_size)
        self.key = nn.Linear(config.hidden_size, config.hidden_size)
        self.value = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(
        self, asking: torch.Tensor, queries: Packing, states: torch.Tensor, keys: Packing, output_attentions: bool
    ) -> StatesAndWeights:
        """The tokens `asking`, packed as `queries`, attend to all `states`, packed as `keys`."""
        projected = (self.query(asking), self.key(states), self.value(states))
        query, key, value = (part.unflatten(-1, (-1, self.head_size)) for part in projected)
        rate = self.config.attention_probs_dropout_prob if self.training else 0.0
        kernel = "eager" if output_attentions else self.config._attn_implementation  # only eager has weights
        learns_in_half = query.requires_grad and query.dtype == torch.bfloat16
        if kernel == "sdpa" and query.device.type == "cpu" and (rate or learns_in_half):
            kernel = "eager"  # there the fused kernel has no dropout, and a slow backward pass in bfloat16
        if kernel == "sdpa" and not rate and (mixed := attend_unpadded(query, key, value, queries, keys)) is not None:
            return mixed.flatten(1), None

        rows = (queries.to_rows(query), keys.to_rows(key), keys.to_rows(value))
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(kernel, eager_attention_forward)
        attended, weights = attend(
            self,
            *(part.transpose(1, 2) for part in rows),  # B,heads,L,size
            None if keys.bias is None else keys.bias.to(query.dtype),
            scaling=self.head_size**-0.5,
            dropout=rate,
            real_queries=queries.real if output_attentions else None,
        )
        return queries.from_rows(attended.flatten(2)), weights


class UniterResidualOutput(nn.Module):
    def __init__(self, config: UniterConfig, input_size: int) -> None:
        super().__init__()
        self.dense = nn.Linear(input_size, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.dropout = Dropout(config.hidden_dropout_prob)

    def forward(self, projected: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        """`projected` is a result of `dense`."""
        return self.LayerNorm(self.dropout(projected, residual))


class UniterLayer(GradientCheckpointingLayer):
    # A context for the products of some states, in which the package chooses faster kernels. Whatever a backward pass
    # may run again enters it by itself.
    kernels: ClassVar[Callable[[torch.Tensor], AbstractContextManager[object]]] = nullcontext

    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.attention = nn.ModuleDict(
            {"self": UniterSelfAttention(config), "output": UniterResidualOutput(config, config.hidden_size)}
        )
        self.intermediate = nn.ModuleDict({"dense": nn.Linear(config.hidden_size, config.intermediate_size)})
        self.activation = ACT2FN[config.hidden_act]
        self.output = UniterResidualOutput(config, config.intermediate_size)

    def forward(
        self, states: torch.Tensor, packing: Packing, wanted: Packing, output_attentions: bool
    ) -> StatesAndWeights:
        """The next states of the tokens in `wanted`, which is `packing` or a part of it."""
        asking = states if wanted is packing else wanted.pick(states)
        merge = cast(UniterResidualOutput, self.attention["output"])
        with UniterLayer.kernels(states):
            mixed, weights = self.attention["self"](asking, wanted, states, packing, output_attentions)
            asking = merge(merge.dense(mixed), asking)
            wide = self.intermediate["dense"](asking)
        learns = self.training and wide.requires_grad and not torch.compiler.is_compiling()
        if learns and wide.numel() >= LARGE_ACTIVATION:  # the backward pass redoes the activation instead of holding it
            return self.output(checkpoint(self._narrow, wide, use_reentrant=False), asking), weights
        return self.output(self._narrow(wide), asking), weights

    def _narrow(self, wide: torch.Tensor) -> torch.Tensor:
        with UniterLayer.kernels(wide):
            return self.output.dense(self.activation(wide))


class UniterEncoder(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.layer = nn.ModuleList(UniterLayer(config) for _ in range(config.num_hidden_layers))

    def compile(self, *args: Any, **options: Any) -> None:
        """The layers share their graphs, for any lengths. Packing depends on the masks' values, and stays outside."""
        for layer in self.layer:
            layer.compile(*args, **({"dynamic": True} | options))

    def forward(
        self,
        states: torch.Tensor,
        packing: Packing,
        wanted: Packing,
        output_hidden_states: bool,
        output_attentions: bool,
    ) -> tuple[torch.Tensor, tuple[torch.Tensor, ...] | None, tuple[torch.Tensor, ...] | None]:
        """The last states of `wanted`, packed; then every layer's states and weights, in slots, where asked for."""
        all_states, all_weights = [], []

        def recorded(states: torch.Tensor) -> torch.Tensor:
            if not output_hidden_states:
                return states
            all_states.append(packing.to_slots(states))
            return packing.from_slots(all_states[-1])  # going on from what is returned gives that a gradient

        for depth, layer in enumerate(self.layer, 1):
            asking = wanted if depth == len(self.layer) else packing
            states, weights = layer(recorded(states), packing, asking, output_attentions)
            if output_attentions:
                all_weights.append(weights)
        return recorded(states), tuple(all_states) or None, tuple(all_weights) or None

    def states_of(self, part: Embedded) -> torch.Tensor:
        """B,slots,H: the last states of one modality alone."""
        packing = packing_of([part])
        return packing.to_slots(self(packing.join([part]), packing, packing, False, False)[0])


class UniterPooler(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, first_tokens: torch.Tensor) -> torch.Tensor:
        with without_autocast(first_tokens):
            return self.dense(first_tokens).tanh()


@dataclass
class UniterModelOutput(ModelOutput):
    """All in the padded layout, text slots before region slots, with zeros at padding."""

    last_hidden_state: torch.Tensor | None = None  # B,T+K,H
    pooler_output: torch.Tensor | None = None  # B,H
    text_hidden_state: torch.Tensor | None = None  # B,T,H
    region_hidden_state: torch.Tensor | None = None  # B,K,H
    hidden_states: tuple[torch.Tensor, ...] | None = None
    attentions: tuple[torch.Tensor, ...] | None = None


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
        if isinstance(module, Part):
            module.initialise()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "peft_config" and not self._tied_weights_keys:  # PEFT sets it just before it wraps the head
            new = {weight.partition(".")[0] for weight in self.new_weights}  # the base cannot give these back
            frozen = [addition.name for addition in mounted(self) if addition.is_frozen and addition.name not in new]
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
        config, joins_both = self.config, mounted(self.uniter) and self.task != "classification"
        is_known = config.training_inputs or config.converted or joins_both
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
        pair = pair._replace(pooled=encoded.pooler_output)
        for addition in mounted(self):
            pair = addition.summarise(pair)
        return encoded, pair

    def amend(self, logits: torch.Tensor, pair: Pair) -> torch.Tensor:
        """A head's logits, after whatever is mounted on it has had its say."""
        for addition in mounted(self):
            logits = addition.amend(logits, pair, self)
        return logits

    def with_idle(self, values: torch.Tensor, *modules: nn.Module) -> torch.Tensor:
        """`values`, through which modules that this step may not run get the gradient that DDP waits for."""
        if not (self.training and self.config.idle_gradients and torch.is_grad_enabled()):
            return values
        weights = (weight for module in modules for weight in module.parameters() if weight.requires_grad)
        return values + sum(weight[:0].sum().to(values) for weight in weights)

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        rows = self.config.vocab_size
        table = super().resize_token_embeddings(*args, **kwargs)
        if self.config.vocab_size != rows:  # an adapter must bring them: its base has the earlier ones
            resized = (name for name, _ in self.named_parameters() if name in WORD_TABLES)
            self.new_weights = sorted({*self.new_weights, *resized})
        for addition in mounted(self):
            addition.resize_words(table)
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

    @staticmethod
    def start_labels(model: Any, name: Source, options: dict[str, Any]) -> None:
        """Where the package is imported, it starts a starter's new labels from their names here."""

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
        cls.start_labels(model, source, kwargs)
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

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        live, self.config = self.config, self.stored_config()
        # Transformers adds this class to the map, and `AutoModel` must work without the package too.
        self.config.auto_map = {"AutoModel": f"{Path(__file__).stem}.UniterModel"}
        self.config.before_saving = partial(carry_code, self, Path(__file__), Path(save_directory))
        try:
            super().save_pretrained(save_directory, *args, **({"save_original_format": False} | kwargs))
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


def two_layer_head(
    config: UniterConfig, inputs: int, hidden: int, outputs: int, activation: type[nn.Module] = nn.GELU
) -> nn.Sequential:
    norm = nn.LayerNorm(hidden, eps=config.layer_norm_eps)
    return nn.Sequential(nn.Linear(inputs, hidden), activation(), norm, nn.Linear(hidden, outputs))


def mean_or_zero(values: torch.Tensor) -> torch.Tensor:
    """The mean, except that nothing to learn from gives a loss of 0 instead of NaN."""
    return values.sum() / max(values.numel(), 1)


def softmax_loss(logits: torch.Tensor, labels: torch.Tensor, config: UniterConfig) -> torch.Tensor:
    return functional.cross_entropy(logits.float(), labels, label_smoothing=config.label_smoothing)


def sigmoid_loss(logits: torch.Tensor, targets: torch.Tensor, config: UniterConfig) -> torch.Tensor:
    """Summed over the labels, and averaged over the batch."""
    targets = targets.float().lerp(targets.float().mean(1, keepdim=True), config.label_smoothing)
    return functional.binary_cross_entropy_with_logits(logits.float(), targets, reduction="sum") / len(logits)


def with_label_offsets(logits: torch.Tensor, config: UniterConfig) -> torch.Tensor:
    """For a training loss, which then supplies some of each label's prior. They do not outlive a change of labels."""
    offsets = config.label_offsets or ()
    return logits + logits.new_tensor(offsets) if len(offsets) == logits.shape[1] else logits


def classification_loss(logits: torch.Tensor, labels: torch.Tensor, config: UniterConfig) -> torch.Tensor:
    """The loss of `config.problem_type`. Unset, that follows from the shapes, as in BERT."""
    problem, width = config.problem_type, logits.shape[1]
    if problem == "regression" or (problem is None and width == 1):
        return functional.mse_loss(logits.float(), labels.float().view_as(logits))
    if problem == "multi_label_classification" or width == 1 or (problem is None and labels.shape == logits.shape):
        return sigmoid_loss(logits, labels.view_as(logits), config) / width
    return softmax_loss(logits, labels if labels.shape == logits.shape else labels.long().flatten(), config)


def contrastive_loss(logits: torch.Tensor, matches: torch.Tensor) -> torch.Tensor:
    """InfoNCE in both directions over texts × photos. A batch's other true pairs do not count as rivals."""
    own = torch.arange(len(logits), device=logits.device)
    logits = logits.float().masked_fill(matches.bool() & (own[:, None] != own), -torch.inf)
    return (functional.cross_entropy(logits, own) + functional.cross_entropy(logits.T, own)) / 2


def direction(states: torch.Tensor) -> torch.Tensor:
    """B,slots,H to B,H of unit length. Padding's states are zero, so the sum points where the mean does."""
    return functional.normalize(states.float().sum(1))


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


@dataclass
class UniterPreTrainingOutput(HeadOutput):
    loss: torch.Tensor | None = None
    logits: torch.Tensor | None = None  # B,2 for ITM; B,B for ITC; otherwise a row for each masked position
    wra_distance: torch.Tensor | None = None  # B, for ITM with labels and a non-zero `wra_weight`
    hidden_states: tuple[torch.Tensor, ...] | None = None
    attentions: tuple[torch.Tensor, ...] | None = None


class OwnObjective(Protocol):
    """A user's objective. It runs inside `forward`, so that DDP, autocast and adapters apply to it."""

    def __call__(self, model: "UniterForPreTraining", **inputs: torch.Tensor) -> UniterPreTrainingOutput: ...

    def count_loss_terms(self, batch: Batch) -> int: ...


class UniterWordPredictions(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        size = config.hidden_size
        self.transform = nn.ModuleDict(
            {"dense": nn.Linear(size, size), "LayerNorm": nn.LayerNorm(size, eps=config.layer_norm_eps)}
        )
        self.activation = ACT2FN[config.hidden_act]
        self.decoder = nn.Linear(size, config.vocab_size, bias=False)
        self.bias = nn.Parameter(torch.zeros(config.vocab_size))

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        states = self.transform["LayerNorm"](self.activation(self.transform["dense"](states)))
        return self.decoder(states) + self.bias


class UniterFeatureRegression(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        size = config.hidden_size
        self.net = nn.Sequential(nn.Linear(size, size), nn.GELU(), nn.LayerNorm(size, eps=config.layer_norm_eps))
        self.weight = nn.Parameter(torch.empty(size, config.region_feature_size))  # tied to the region projection
        self.bias = nn.Parameter(torch.zeros(config.region_feature_size))

    def forward(self, states: torch.Tensor, projection: nn.Linear) -> torch.Tensor:
        weight = self.weight.T
        if hasattr(projection, "base_layer") and projection.weight is self.weight:
            # Merging an adapter will change the tied weight, so what the adapted layer does is read off it.
            basis = torch.eye(len(weight), dtype=weight.dtype, device=weight.device)
            weight = projection(basis) - projection(0 * basis[:1])
        return functional.linear(self.net(states), weight, self.bias)


class UniterForPreTraining(UniterPreTrainedModel):
    """UNITER with the heads of every pre-training objective. One call runs one objective.

    Args:
        config: Its `wra_weight` weighs word-region alignment in matching.
    """

    tasks = ("pretrain", "vcr-pretrain")
    default_labels = UNNAMED_LABELS
    smooths_labels = True
    _auto_class = "AutoModelForPreTraining"
    _tied_weights_keys = {
        "cls.predictions.decoder.weight": "uniter.embeddings.word_embeddings.weight",
        "feat_regress.weight": "uniter.img_embeddings.img_linear.weight",
    }

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        size = config.hidden_size
        self.uniter = UniterModel(self.config)
        self.cls = nn.ModuleDict({"predictions": UniterWordPredictions(config)})
        self.feat_regress = UniterFeatureRegression(config)
        self.region_classifier = nn.ModuleDict({"net": two_layer_head(config, size, size, config.num_region_classes)})
        self.itm_output = nn.Linear(size, 2)
        self.post_init()

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, UniterWordPredictions | UniterFeatureRegression):
            initialization.zeros_(module.bias)
        if isinstance(module, UniterFeatureRegression):
            initialization.normal_(module.weight, std=self.config.initializer_range)

    def _adjust_bias(self, tied: nn.Module, source: nn.Module) -> None:
        """Transformers fits a tied layer's bias to its weight's rows, but the regression weight is transposed."""
        if not isinstance(tied, UniterFeatureRegression):
            super()._adjust_bias(tied, source)

    def get_output_embeddings(self) -> nn.Module:
        return self.cls.get_submodule("predictions.decoder")

    def set_output_embeddings(self, decoder: nn.Linear) -> None:
        head = cast(UniterWordPredictions, self.cls["predictions"])
        head.decoder = decoder
        head.bias = nn.Parameter(functional.pad(head.bias.detach(), (0, len(decoder.weight) - len(head.bias))))

    def count_loss_terms(self, batch: Batch) -> int | None:
        objective = cast(str | OwnObjective, batch.get("objective", "itm"))
        if not isinstance(objective, str):
            return objective.count_loss_terms(batch)
        if objective in REGION_OBJECTIVES:
            return int(batch["masked_regions"].sum())
        return len(batch["labels"]) if objective == "itc" else super().count_loss_terms(batch)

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
        labels: torch.Tensor | None = None,
        region_labels: torch.Tensor | None = None,
        objective: str | OwnObjective = "itm",
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        inputs_embeds: torch.Tensor | None = None,
        text_features: torch.Tensor | None = None,
        region_classes: torch.Tensor | None = None,
    ) -> UniterPreTrainingOutput:
        """`logits` are B,2 for "itm" and B,B for "itc". For the others, they have a row for each masked position.

        Args:
            objective: "itm" (matching, plus word-region alignment), "mlm" (masked words), "mrfr", "mrc" or "mrc_kl"
                (the features, class or class distribution of `masked_regions`), "itc" (each text against each photo
                of the batch, with the encoder run on either alone), or an objective of your own.
            labels: For "itm", B with 1 for a true pair. For "mlm", B,T with -100 at unmasked positions; without
                them, the logits cover the `[MASK]` tokens. For "itc", B,B with 1 where a text (row) fits a photo.
            region_labels: For "mrc" and "mrc_kl", B,K,C detector probabilities.

        Example:
            >>> fits = model(**processor(images="photo.jpg", text="a red bus")).logits.softmax(1)[0, 1]
            >>> logits = model(**processor(images="photo.jpg", text="a [MASK] bus"), objective="mlm").logits
            >>> word = processor.tokenizer.decode(logits.argmax(1))
        """
        text = TextInputs(input_ids, attention_mask, token_type_ids, inputs_embeds, text_features)
        photo = PhotoInputs(
            region_features, region_positions, region_mask, region_type_ids, masked_regions, region_classes
        )
        asked = (output_attentions, output_hidden_states)
        if not isinstance(objective, str):
            given = text._asdict() | photo._asdict() | {"labels": labels}
            output = objective(self, **{name: value for name, value in given.items() if value is not None})
        elif objective == "itm":
            output = self._match(text, photo, labels, asked)
        elif objective == "itc":
            output = self._contrast(text, photo, labels)
        elif objective == "mlm":
            output = self._predict_words(text, photo, labels, asked)
        elif objective in REGION_OBJECTIVES:
            output = self._predict_regions(objective, text, photo, region_labels, asked)
        else:
            raise ValueError(f"There is no objective '{objective}'. Choose from {', '.join(OBJECTIVES)}.")
        if output.loss is not None:
            heads = (self.cls, self.feat_regress, self.region_classifier, self.itm_output, *mounted(self))
            output.loss = self.with_idle(output.loss, *heads)
        return output

    def _match(
        self, text: TextInputs, photo: PhotoInputs, labels: torch.Tensor | None, asked: Asked
    ) -> UniterPreTrainingOutput:
        if labels is not None and labels.ndim != 1:
            raise ValueError("The objective 'itm' takes a label for each pair. For masked words pass objective='mlm'.")
        self.require_inputs(text, photo)
        has_both = text.slots is not None and photo.region_features is not None
        aligns = labels is not None and has_both and self.config.wra_weight != 0
        encoded, pair = self.encode_pair(text, photo, *asked, wanted_states=aligns)
        with without_autocast(encoded.pooler_output):
            logits = self.amend(self.itm_output(encoded.pooler_output), pair)
        loss, distance = None if labels is None else softmax_loss(logits, labels, self.config), None
        if loss is not None and labels is not None and aligns:
            states = (encoded.text_hidden_state, encoded.region_hidden_state)
            distance = word_region_alignment(*states, text.attention_mask, photo.region_mask).distance
            loss = loss + self.config.wra_weight * torch.where(labels == 1, distance, -distance).mean()
        return UniterPreTrainingOutput(loss, logits, distance, encoded.hidden_states, encoded.attentions)

    def _contrast(self, text: TextInputs, photo: PhotoInputs, labels: torch.Tensor | None) -> UniterPreTrainingOutput:
        if photo.region_features is None or (labels is not None and labels.shape != (len(photo.region_features),) * 2):
            raise ValueError("The objective 'itc' needs text and regions, and takes `labels` of shape (batch, batch).")
        halves = (
            self.run_encoder(*half, wanted_states=True) for half in ((text, PhotoInputs()), (TextInputs(), photo))
        )
        texts, photos = (direction(encoded.last_hidden_state) for encoded in halves)
        logits = texts @ photos.T / CONTRASTIVE_TEMPERATURE
        return UniterPreTrainingOutput(None if labels is None else contrastive_loss(logits, labels), logits)

    def _predict_words(
        self, text: TextInputs, photo: PhotoInputs, labels: torch.Tensor | None, asked: Asked
    ) -> UniterPreTrainingOutput:
        if labels is not None and labels.shape == text.real().shape:
            chosen = labels != IGNORED
        elif labels is None and text.input_ids is not None:
            chosen = text.input_ids.eq(self.config.mask_token_id or 0) & text.real()
        else:
            raise ValueError("The objective 'mlm' needs `input_ids`, and `labels` of the same shape.")
        regions = 0 if photo.region_features is None else photo.region_features.shape[1]
        encoded, pair = self.encode_pair(text, photo, *asked, wanted_states=functional.pad(chosen, (0, regions)))
        logits = self.cls["predictions"](states := encoded.text_hidden_state[chosen])
        for addition in mounted(self):
            logits = addition.amend_words(logits, states, chosen.nonzero()[:, 0], pair, self)
        loss = None if labels is None else self._class_loss(logits, labels[chosen])
        return UniterPreTrainingOutput(loss, logits, None, encoded.hidden_states, encoded.attentions)

    def _predict_regions(
        self, objective: str, text: TextInputs, photo: PhotoInputs, class_probs: torch.Tensor | None, asked: Asked
    ) -> UniterPreTrainingOutput:
        if photo.region_features is None or photo.masked_regions is None:
            raise ValueError(f"The objective '{objective}' needs `region_features` and `masked_regions`.")
        chosen, words = photo.masked_regions.bool() & photo.real(), 0 if text.slots is None else text.slots.shape[1]
        encoded = self.run_encoder(text, photo, *asked, wanted_states=functional.pad(chosen, (words, 0)))
        states = encoded.region_hidden_state[chosen]
        if objective == "mrfr":
            logits = self.feat_regress(states, self.uniter.img_embeddings.img_linear)
            loss: torch.Tensor | None = mean_or_zero((logits.float() - photo.region_features[chosen].float()).square())
        else:
            logits = self.region_classifier["net"](states)
            loss = None if class_probs is None else self._region_class_loss(objective, logits, class_probs[chosen])
        return UniterPreTrainingOutput(loss, logits, None, encoded.hidden_states, encoded.attentions)

    def _region_class_loss(self, objective: str, logits: torch.Tensor, probs: torch.Tensor) -> torch.Tensor:
        if logits.shape != probs.shape:
            raise ValueError(f"`region_labels` have {probs.shape[-1]} classes, but the model has {logits.shape[-1]}.")
        if objective == "mrc":
            return self._class_loss(logits, probs[:, 1:].argmax(1) + 1)  # never the background
        # A mean over classes as well as regions, as in the original, so this loss is C times smaller than a KL.
        return mean_or_zero(functional.kl_div(logits.float().log_softmax(1), probs.float(), reduction="none"))

    def _class_loss(self, logits: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
        return softmax_loss(logits, classes, self.config) if len(classes) else logits.float().sum()


class UniterForVisualQuestionAnswering(UniterPreTrainedModel):
    """Answers a question about a photo, from a fixed list.

    Args:
        config: Its `id2label` names the answers.
    """

    tasks = ("vqa",)
    smooths_labels = True
    _auto_class = "AutoModelForVisualQuestionAnswering"

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.uniter = UniterModel(self.config)
        self.vqa_output = two_layer_head(config, config.hidden_size, 2 * config.hidden_size, config.num_labels)
        self.post_init()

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
        labels: torch.Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        inputs_embeds: torch.Tensor | None = None,
        text_features: torch.Tensor | None = None,
        region_classes: torch.Tensor | None = None,
    ) -> UniterClassifierOutput:
        """`logits` are B,answers, each for a sigmoid.

        Args:
            labels: B,answers, soft scores in 0–1.

        Example:
            >>> logits = model(**processor(images="photo.jpg", text="What colour is the bus?")).logits
            >>> answer = model.config.id2label[logits.argmax().item()]
        """
        text = TextInputs(input_ids, attention_mask, token_type_ids, inputs_embeds, text_features)
        photo = PhotoInputs(
            region_features, region_positions, region_mask, region_type_ids, masked_regions, region_classes
        )
        self.require_inputs(text, photo)
        encoded, pair = self.encode_pair(text, photo, output_attentions, output_hidden_states)
        logits = self.amend(self.vqa_output(pair.pooled), pair)
        loss = None if labels is None else sigmoid_loss(logits, labels, self.config)
        return UniterClassifierOutput(loss, logits, encoded.hidden_states, encoded.attentions)


class UniterForVisualEntailment(UniterPreTrainedModel):
    """Tells whether a photo contradicts a sentence, entails it, or does neither.

    Args:
        config: Other labels than those three may be given. With a `problem_type`, the loss is that type's.
    """

    tasks = ("entailment",)
    default_labels = ENTAILMENT_LABELS
    smooths_labels = True
    _auto_class = "AutoModelForSequenceClassification"

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.uniter = UniterModel(self.config)
        # The original reuses VQA's head and loss, and so its name.
        self.vqa_output = two_layer_head(config, config.hidden_size, 2 * config.hidden_size, self.config.num_labels)
        self.post_init()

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
        labels: torch.Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        inputs_embeds: torch.Tensor | None = None,
        text_features: torch.Tensor | None = None,
        region_classes: torch.Tensor | None = None,
    ) -> UniterClassifierOutput:
        """`logits` are B,3.

        Args:
            labels: B: 0 for contradiction, 1 for entailment, 2 for neutral.

        Example:
            >>> logits = model(**processor(images="photo.jpg", text="The bus is empty.")).logits
            >>> verdict = model.config.id2label[logits.argmax().item()]
        """
        text = TextInputs(input_ids, attention_mask, token_type_ids, inputs_embeds, text_features)
        photo = PhotoInputs(
            region_features, region_positions, region_mask, region_type_ids, masked_regions, region_classes
        )
        self.require_inputs(text, photo)
        encoded = self.run_encoder(text, photo, output_attentions, output_hidden_states)
        logits, loss = self.vqa_output(encoded.pooler_output), None
        if labels is not None and self.config.problem_type is None:
            loss = sigmoid_loss(logits, functional.one_hot(labels, logits.shape[1]), self.config)
        elif labels is not None:
            loss = classification_loss(logits, labels, self.config)
        return UniterClassifierOutput(loss, logits, encoded.hidden_states, encoded.attentions)


class UniterForSequenceClassification(UniterPreTrainedModel):
    """Gives a photo, with a text that may be empty, a user's own labels or numbers.

    Args:
        config: Its `problem_type` picks the loss; unset, that follows from the labels as in BERT.
    """

    tasks = ("classification",)
    _auto_class = "AutoModelForSequenceClassification"

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.uniter = UniterModel(self.config)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.smooths_labels = config.num_labels > 1 and config.problem_type != "regression"
        self.post_init()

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
        labels: torch.Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        inputs_embeds: torch.Tensor | None = None,
        text_features: torch.Tensor | None = None,
        region_classes: torch.Tensor | None = None,
    ) -> UniterClassifierOutput:
        """`logits` are B,labels.

        Args:
            labels: B indices; or B,labels with 1 for each that applies; or the numbers to predict.

        Example:
            >>> logits = model(**processor(images="photo.jpg", text="Leather boots")).logits
            >>> label = model.config.id2label[logits.argmax().item()]
        """
        text = TextInputs(input_ids, attention_mask, token_type_ids, inputs_embeds, text_features)
        photo = PhotoInputs(
            region_features, region_positions, region_mask, region_type_ids, masked_regions, region_classes
        )
        self.require_inputs(text, photo)
        encoded = self.run_encoder(text, photo, output_attentions, output_hidden_states)
        logits = self.amend(self.classifier(self.dropout(encoded.pooler_output)), Pair(text, photo))
        taught = with_label_offsets(logits, self.config) if self.training else logits
        loss = None if labels is None else classification_loss(taught, labels, self.config)
        kind = UniterSoftmaxOutput if self.smooths_labels else UniterClassifierOutput
        return kind(loss, logits, encoded.hidden_states, encoded.attentions)


class UniterForImageTextRetrieval(UniterPreTrainedModel):
    """Scores how well a text fits a photo.

    Args:
        config: In training, its `num_hard_negatives` keeps only that many best-scoring wrong pairs of each group.
            Given several labels or a `problem_type`, such as grades of relevance, the head classifies each pair.
    """

    tasks = ("retrieval", "foils")
    default_labels = UNNAMED_LABELS
    _auto_class = "AutoModelForSequenceClassification"

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        width = self.config.num_labels if self.config.has_labels else 1
        self.ranks = width == 1 and self.config.problem_type is None
        self.uniter = UniterModel(self.config)
        self.itm_output = nn.Linear(config.hidden_size, 2)  # only the start of `rank_output`; never trained here
        self.rank_output = nn.Linear(config.hidden_size, width)
        self.post_init()

    @torch.no_grad()
    def start_head(self, missing: Collection[str]) -> None:
        if self.ranks and "rank_output.weight" in missing and "itm_output.weight" not in missing:
            self.rank_output.weight.copy_(self.itm_output.weight[1:])
            self.rank_output.bias.copy_(self.itm_output.bias[1:])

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
        labels: torch.Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        inputs_embeds: torch.Tensor | None = None,
        text_features: torch.Tensor | None = None,
        region_classes: torch.Tensor | None = None,
    ) -> UniterClassifierOutput:
        """`logits` are B,1.

        Args:
            labels: B: 1 for a true pair, followed by 0 for each wrong pair that it must beat.

        Example:
            >>> inputs = processor(images=["photo.jpg", "photo.jpg"], text=["a red bus", "two cats"])
            >>> best = model(**inputs).logits.argmax().item()
        """
        text = TextInputs(input_ids, attention_mask, token_type_ids, inputs_embeds, text_features)
        photo = PhotoInputs(
            region_features, region_positions, region_mask, region_type_ids, masked_regions, region_classes
        )
        self.require_inputs(text, photo)
        every_logit = None
        if labels is not None and self.ranks and self.training and self.config.num_hard_negatives:
            every_logit = self._score_without_dropout(text, photo, len(labels))
            kept = self.hardest_rows(every_logit, labels)
            text, photo, labels = text.map(lambda rows: rows[kept]), photo.map(lambda rows: rows[kept]), labels[kept]
        encoded, pair = self.encode_pair(text, photo, output_attentions, output_hidden_states)
        logits = self.logits_of(encoded, pair)
        loss = None if labels is None else self.with_idle(self._loss(logits, labels), self.itm_output)
        logits = logits if every_logit is None else every_logit
        return UniterClassifierOutput(loss, logits, encoded.hidden_states, encoded.attentions)

    def logits_of(self, encoded: UniterModelOutput, pair: Pair) -> torch.Tensor:
        assert encoded.pooler_output is not None
        with without_autocast(encoded.pooler_output):
            logits = self.rank_output(encoded.pooler_output)
        return self.amend(logits, pair) if self.ranks else logits

    def _loss(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if not self.ranks:
            return classification_loss(logits, labels, self.config)
        scores, true = logits[:, 0].float().sigmoid(), labels == 1
        rival = scores[true][_groups(labels)]
        return mean_or_zero((self.config.margin + scores - rival)[~true].relu())

    def count_loss_terms(self, batch: Batch) -> int | None:
        if not self.ranks:
            return super().count_loss_terms(batch)
        negatives = _groups(batch["labels"]).bincount() - 1
        return int(negatives.clamp(max=self.config.num_hard_negatives or len(batch["labels"])).sum())

    def embed_alone(self, one_modality: Batch) -> Pair:
        """Texts, or one photo, as `score_texts` takes them: embedded once, however many pairs they are in."""
        halves = TextInputs.of(one_modality), PhotoInputs.of(one_modality)
        return Pair(*halves, *self.uniter.embed(*halves))

    def score_texts(self, texts: Pair, photo: Pair) -> torch.Tensor:
        """B: each text's logit with the one photo."""
        assert texts.words is not None and photo.regions is not None
        count = len(texts.words.real)
        repeated = photo.photo.map(lambda values: values.expand(count, *values.shape[1:]))
        pair = self.uniter.join(texts._replace(photo=repeated, regions=photo.regions.repeat(count)))
        return self.logits_of(self.uniter.encode(pair.words, pair.regions, False), pair)[:, -1]

    def hardest_rows(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """For each group, the row of its true pair and then those of its best-scoring wrong pairs."""
        groups = _groups(labels)
        by_score = logits[:, 0].float().masked_fill(labels == 1, torch.inf).argsort(descending=True, stable=True)
        order = by_score[groups[by_score].argsort(stable=True)]
        rank = torch.arange(len(labels), device=labels.device) - (labels == 1).nonzero()[groups, 0]
        return order[rank <= self.config.num_hard_negatives]

    @torch.no_grad()
    def _score_without_dropout(self, text: TextInputs, photo: PhotoInputs, count: int) -> torch.Tensor:
        self.eval()
        try:
            parts = (itemgetter(slice(start, start + MINING_ROWS)) for start in range(0, count, MINING_ROWS))
            return torch.cat([self.logits_of(*self.encode_pair(text.map(part), photo.map(part))) for part in parts])
        finally:
            self.train()
            torch.clear_autocast_cache()  # weights cast without gradient must not be reused by the training pass


def _groups(labels: torch.Tensor) -> torch.Tensor:
    if labels.ndim != 1 or labels[0] != 1:
        raise ValueError(
            "Retrieval labels must be one row of groups, each a 1 (true pair) followed by 0s (wrong pairs)."
        )
    return (labels == 1).cumsum(0) - 1


class UniterForMultipleChoice(UniterPreTrainedModel):
    """Picks, among several texts, the one that is right about a photo.

    Args:
        config: The model's sizes. Its token types grow to four.
    """

    tasks = ("multiple-choice", "vcr")
    num_types = 4
    smooths_labels = True
    _auto_class = "AutoModelForMultipleChoice"

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.uniter = UniterModel(self.config)
        self.vcr_output = two_layer_head(config, config.hidden_size, 2 * config.hidden_size, 2, nn.ReLU)
        self.post_init()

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
        labels: torch.Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        inputs_embeds: torch.Tensor | None = None,
        text_features: torch.Tensor | None = None,
        region_classes: torch.Tensor | None = None,
    ) -> UniterClassifierOutput:
        """The text is B,C,T for C choices, and `logits` are B,C.

        A choice whose attention mask is all zero is padding: it scores -10000 and has no row in the hidden states.

        Args:
            labels: B, the right choice's index.

        Example:
            >>> inputs = processor(images="photo.jpg", text="Why is he running?", choices=["He is late.", "For fun."])
            >>> choice = model(**inputs).logits.argmax().item()
        """
        text = TextInputs(input_ids, attention_mask, token_type_ids, inputs_embeds, text_features)
        photo = PhotoInputs(
            region_features, region_positions, region_mask, region_type_ids, masked_regions, region_classes
        )
        self.require_inputs(text, photo)
        real = text.real(dimensions=3).any(2)

        def rows(choices: torch.Tensor) -> torch.Tensor:
            """B,C,… to a row for each choice. An exported graph cannot leave the padding out."""
            return choices.flatten(0, 1) if torch.compiler.is_exporting() else choices[real]

        questions = rows(torch.arange(real.shape[0], device=real.device)[:, None].expand_as(real))
        photo = photo.map(lambda values: values[questions])
        encoded = self.run_encoder(text.map(rows), photo, output_attentions, output_hidden_states)
        verdicts = self.vcr_output(encoded.pooler_output)  # "wrong" and "right"; the original ranks by the second
        if torch.compiler.is_exporting():
            logits = verdicts[:, 1].view_as(real).masked_fill(~real, PADDING_SCORE)
        else:
            logits = verdicts.new_full(real.shape, PADDING_SCORE).index_put((real,), verdicts[:, 1])
        loss = None
        if labels is not None:
            loss = softmax_loss(verdicts, rows(functional.one_hot(labels, real.shape[1])), self.config)
        return UniterClassifierOutput(loss, logits, encoded.hidden_states, encoded.attentions)

    def count_loss_terms(self, batch: Batch) -> int:
        return int(TextInputs.of(batch).real(dimensions=3).any(2).sum())


class UniterWeightedPool(nn.Module):
    """With "Attention" in its name, Transformers would refuse `set_attn_implementation` to this file's model."""

    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.fc = nn.Sequential(nn.Linear(config.hidden_size, 1), nn.ReLU())
        self.dropout = nn.Dropout(config.attention_probs_dropout_prob)

    def forward(self, states: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        weights = self.fc(states).masked_fill(~real[..., None], -torch.inf).softmax(1)
        return (self.dropout(weights) * states).sum(1)


class UniterForVisualReasoning(UniterPreTrainedModel):
    """Tells whether a sentence is true of two photos, or gives the three other labels.

    Args:
        config: Its `reasoning_head` picks "triplet" (one row with both photos), "pair" (one row for each) or
            "pair-biattn" (the two rows then attend to each other).
    """

    tasks = ("nlvr2",)
    num_types = 3
    new_type_source = REGION_TYPE
    default_labels = UNNAMED_LABELS
    smooths_labels = True
    _auto_class = "AutoModelForSequenceClassification"

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        size, heads, rate = config.hidden_size, config.num_attention_heads, config.attention_probs_dropout_prob
        self.uniter = UniterModel(self.config)
        if config.reasoning_head == "pair-biattn":
            self.attn1, self.attn2 = (nn.MultiheadAttention(size, heads, rate, batch_first=True) for _ in range(2))
            self.fc = nn.Sequential(nn.Linear(2 * size, size), nn.ReLU(), nn.Dropout(config.hidden_dropout_prob))
            self.attn_pool = UniterWeightedPool(config)
        self.nlvr2_output = nn.Linear(size if config.reasoning_head == "triplet" else 2 * size, self.config.num_labels)
        self.post_init()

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
        labels: torch.Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        inputs_embeds: torch.Tensor | None = None,
        text_features: torch.Tensor | None = None,
        region_classes: torch.Tensor | None = None,
    ) -> UniterClassifierOutput:
        """The regions are B,2,K,…, and `logits` are B,2. Hidden states of the pair variants have 2B rows.

        Args:
            labels: B, with 1 for true.

        Example:
            >>> inputs = processor(images=[["left.jpg", "right.jpg"]], text=["Both photos show a dog."])
            >>> is_true = model(**inputs).logits.argmax().item() == 1
        """
        if region_features is None or region_features.ndim != 4 or region_features.shape[1] != 2:
            raise ValueError("This head needs two photos: `region_features` of shape (batch, 2, regions, D).")
        if region_type_ids is None:
            types = torch.tensor([[REGION_TYPE], [self.config.second_image_type]], device=region_features.device)
            region_type_ids = types.expand(region_features.shape[:3])
        text = TextInputs(input_ids, attention_mask, token_type_ids, inputs_embeds, text_features)
        photo = PhotoInputs(
            region_features, region_positions, region_mask, region_type_ids, masked_regions, region_classes
        )
        self.require_inputs(text, photo)
        variant = self.config.reasoning_head
        if variant == "triplet":
            photo = photo.map(lambda values: values.flatten(1, 2))
        else:
            text = text.map(lambda values: values.repeat_interleave(2, dim=0))
            photo = photo.map(lambda values: values.flatten(0, 1))
        real = torch.cat([text.real(), photo.real()], dim=1)
        encoded = self.run_encoder(text, photo, output_attentions, output_hidden_states, variant == "pair-biattn")
        if variant == "pair-biattn":
            pooled = self._cross_attend(encoded.last_hidden_state, real)
        else:
            pooled = encoded.pooler_output.unflatten(0, (-1, 2 if variant == "pair" else 1)).flatten(1)
        logits = self.nlvr2_output(pooled)
        loss = None if labels is None else classification_loss(logits, labels, self.config)
        return UniterSoftmaxOutput(loss, logits, encoded.hidden_states, encoded.attentions)

    def _cross_attend(self, states: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        """2B,L,H rows to B,2H: each photo's row attends to the other's and is pooled."""
        pooled = []
        for side, attention in enumerate((self.attn1, self.attn2)):
            own, other = states[side::2], states[1 - side :: 2]
            seen, _ = attention(own, other, other, key_padding_mask=~real[1 - side :: 2], need_weights=False)
            pooled.append(self.attn_pool(self.fc(torch.cat([seen, own], dim=2)), real[side::2]))
        return torch.cat(pooled, dim=1)


class UniterForReferringExpression(UniterPreTrainedModel):
    """Picks the region that a phrase means.

    Args:
        config: Its `referring_layers` and `referring_loss` pick the variant. Given labels, such as a phrase's subject
            and object, the head picks a region for each.
    """

    tasks = ("referring",)
    default_labels = UNNAMED_LABELS
    _auto_class = "AutoModelForSequenceClassification"

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        size, roles = config.hidden_size, self.config.num_labels if self.config.has_labels else 1
        self.uniter = UniterModel(self.config)
        has_one_layer = config.referring_layers == 1
        self.re_output = nn.Linear(size, roles) if has_one_layer else two_layer_head(config, size, size, roles)
        self.post_init()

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
        labels: torch.Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        inputs_embeds: torch.Tensor | None = None,
        text_features: torch.Tensor | None = None,
        region_classes: torch.Tensor | None = None,
    ) -> UniterClassifierOutput:
        """`logits` are B,K, or B,labels,K with labels, and -10000 at padding.

        Args:
            labels: The region's index, B or B,labels; -100 is ignored. The loss is a sum, as in the original.

        Example:
            >>> regions = processor.get_extractor()("photo.jpg")
            >>> box = regions.boxes[model(**processor(regions=regions, text="the man on the left")).logits.argmax()]
        """
        text = TextInputs(input_ids, attention_mask, token_type_ids, inputs_embeds, text_features)
        photo = PhotoInputs(
            region_features, region_positions, region_mask, region_type_ids, masked_regions, region_classes
        )
        self.require_inputs(text, photo)
        real = photo.real()[:, None]
        encoded, pair = self.encode_pair(text, photo, output_attentions, output_hidden_states, wanted_states=True)
        # On a slice, PyTorch picks its kernel by whether the weights are frozen, and the last bits would differ.
        scores = self.re_output(encoded.region_hidden_state.contiguous()).mT
        scores = self.amend(scores, pair).masked_fill(~real, PADDING_SCORE)
        logits, loss = scores[:, 0] if scores.shape[1] == 1 else scores, None
        if labels is not None:
            targets = labels.long().view(len(scores), -1).expand(scores.shape[:2]).flatten()
            loss = self._loss(scores.float().flatten(0, 1), targets, real.expand_as(scores).flatten(0, 1))
        return UniterClassifierOutput(loss, logits, encoded.hidden_states, encoded.attentions)

    def _loss(self, logits: torch.Tensor, labels: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        if self.config.referring_loss == "cls":
            return functional.cross_entropy(logits, labels, reduction="sum")
        target = labels.clamp(min=0)[:, None]
        wrong = real.scatter(1, target, False)
        hard = torch.rand_like(logits[:, :1]) < self.config.hard_ratio
        preference = torch.where(hard, logits.detach(), torch.rand_like(logits))
        rival = preference.masked_fill(~wrong, -torch.inf).argmax(1, keepdim=True)
        scores = logits.sigmoid()
        hinges = (self.config.margin + scores.gather(1, rival) - scores.gather(1, target)).relu()
        return hinges[wrong.any(1) & (labels != IGNORED)].sum()

    def count_loss_terms(self, batch: Batch) -> None:
        return None
