"""Weights under UNITER's names before any head is chosen: their identity, a text model's, and another tokenizer."""

import copy
import hashlib
import json
import logging
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from transformers import AutoModel, AutoModelForMaskedLM, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from ..model.configuration_uniter import UniterConfig
from ..model.modeling_uniter import UniterModel, UniterPreTrainedModel
from ..model.transfer import SENTENCES, transfer_weights
from ..processing.extractor_base import without_places
from ..processing.model_names import TOKENIZER, model_folder
from ..processing.processing_uniter import UniterProcessor, require_own_tokenizer
from ..runtime.errors import UserError, refusals_as_mistakes
from ..runtime.files import PathLike, digest, weights_digest
from ..tasks.collator import tokenizer_rules
from ..tasks.registry import get_task
from .hub_files import reading

logger = logging.getLogger(__name__)

State = dict[str, torch.Tensor]
ModelClass = type[UniterPreTrainedModel]

ENCODER = "uniter."
LABEL_FREE = (ENCODER, SENTENCES, "linear_path.", "answer_score.", "match_score.", "pointing_score.")
# These tell how a checkpoint was saved, and not what it computes.
_BOOKKEEPING = ("_name_or_path", "transformers_version", "format_version", "auto_map", "architectures", "dtype")

_ROBERTAS = ("roberta", "xlm-roberta", "camembert")
TEXT_MODEL_TYPES = ("bert", "distilbert", *_ROBERTAS)
_RENAMES = {
    "lm_head.dense": "cls.predictions.transform.dense",
    "lm_head.layer_norm": "cls.predictions.transform.LayerNorm",
    "lm_head.bias": "cls.predictions.bias",
    # DistilBERT
    "transformer.": "encoder.",
    "q_lin": "self.query",
    "k_lin": "self.key",
    "v_lin": "self.value",
    "out_lin": "output.dense",
    "sa_layer_norm": "attention.output.LayerNorm",
    "ffn.lin1": "intermediate.dense",
    "ffn.lin2": "output.dense",
    "output_layer_norm": "output.LayerNorm",
    "vocab_transform": "cls.predictions.transform.dense",
    "vocab_layer_norm": "cls.predictions.transform.LayerNorm",
    "vocab_projector.bias": "cls.predictions.bias",
}
_POSITIONS, _TYPES = (f"uniter.embeddings.{table}_embeddings.weight" for table in ("position", "token_type"))

ROLES = ("cls_token", "sep_token", "pad_token", "mask_token", "unk_token")
VOCABULARY_ROWS = "uniter.grounding.vocabulary.rows"
BY_WORD = (
    "word_embeddings.weight",
    "cls.predictions.bias",
    "cls.predictions.decoder.weight",
    "cls.predictions.decoder.bias",
)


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
        """A model that takes over the tensors: none is drawn or hashed. Only `build` mends an encoder."""
        if (model := self.read_as) is None or type(model) is not model_class:
            with reading(self.name):
                model = model_class.from_pretrained(
                    None, config=self.config, state_dict=self.state, dtype=torch.float32, ignore_mismatched_sizes=True
                )
        is_whole = not any(name.startswith((ENCODER, SENTENCES)) for name in model.new_weights)
        if not is_whole or model.config.type_vocab_size != self.config.type_vocab_size:
            return self.build(model_class, self.config)
        # In a mapped file they are unaligned, which changes the last bits of products, and the file may be replaced.
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data.clone()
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
        ignored, stated = UniterConfig().to_dict(), self.config.to_dict().items()
        config = {name: value for name, value in stated if name not in _BOOKKEEPING and value != ignored.get(name)}
        parts = [config, tokenizer_rules(self.processor.tokenizer), without_places(self.processor.extractor or {})]
        return digest(self.weights_digest, json.dumps(parts, sort_keys=True, default=str))

    def sampled_digest(self) -> str:
        """What adapters and runs of format 1 recorded: the first values of some of the encoder's weights."""
        content = hashlib.sha256()
        for name in sorted(self.state):
            if name.startswith("uniter.encoder.") and name.endswith(("LayerNorm.weight", "query.weight")):
                content.update(self.state[name].flatten()[:4096].float().numpy().tobytes())
        return content.hexdigest()[:16]


def read_text_model(
    name: str, folder: str, text_config: PreTrainedConfig, tokenizer_folder: PathLike | None = None
) -> Checkpoint:
    """Only weights that the checkpoint really has: it may lack a pooler or a language-model head."""
    if text_config.model_type not in TEXT_MODEL_TYPES:
        raise UserError(
            f"{name} is a {text_config.model_type} model. Start from a UNITER checkpoint, or from a text model of "
            f"BERT's architecture ({', '.join(TEXT_MODEL_TYPES)})."
        )
    if getattr(text_config, "position_embedding_type", None) not in (None, "absolute"):
        raise UserError(f"{name} has relative position embeddings. UNITER needs BERT's absolute ones.")
    weights = {f"uniter.{key}": value for key, value in _stored_weights(AutoModel, folder).items()}
    weights |= _stored_weights(AutoModelForMaskedLM, folder)
    state = {}
    for key, value in weights.items():
        for old, new in _RENAMES.items():
            key = key.replace(old, new)
        if key.startswith(("uniter.", "cls.predictions.")):
            state[key] = value
    if text_config.model_type in _ROBERTAS:  # their positions start after the padding id
        state[_POSITIONS] = state[_POSITIONS][text_config.pad_token_id + 1 :]
    types = state.get(_TYPES, torch.zeros(1, text_config.hidden_size))
    state[_TYPES] = types if len(types) > 1 else types.repeat(2, 1)

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder or folder, trust_remote_code=False)
    tokenizer.model_max_length = len(state[_POSITIONS])
    require_own_tokenizer(tokenizer, name, text_config.vocab_size)
    config = UniterConfig(
        vocab_size=text_config.vocab_size,
        mask_token_id=tokenizer.mask_token_id,
        hidden_size=text_config.hidden_size,
        num_hidden_layers=text_config.num_hidden_layers,
        num_attention_heads=text_config.num_attention_heads,
        intermediate_size=len(state["uniter.encoder.layer.0.intermediate.dense.bias"]),
        hidden_act=getattr(text_config, "hidden_act", None) or text_config.activation,
        max_position_embeddings=len(state[_POSITIONS]),
        type_vocab_size=len(state[_TYPES]),
        layer_norm_eps=getattr(text_config, "layer_norm_eps", UniterConfig.layer_norm_eps),
        pad_token_id=text_config.pad_token_id,
    )
    return Checkpoint(name, config, state, UniterProcessor(tokenizer))


def _stored_weights(auto_class: type[AutoModel | AutoModelForMaskedLM], name: str) -> State:
    model, info = auto_class.from_pretrained(
        name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
    )
    return {key: value for key, value in model.state_dict().items() if key not in info["missing_keys"]}


def with_tokenizer(start: Checkpoint, name: str) -> Checkpoint:
    """A token that both have keeps its vector. A new one starts as the mean of the old tokens that spell it."""
    with refusals_as_mistakes(f"The tokenizer {name}", (ValueError, OSError)):
        new = AutoTokenizer.from_pretrained(model_folder(name, needs=TOKENIZER), trust_remote_code=False)
    require_own_tokenizer(new, name)
    if lacking := [role for role in ROLES[:-1] if getattr(new, role) is None]:
        raise UserError(f"The tokenizer {name} has no {lacking[0]}. Give one of BERT's kind.")
    new.model_max_length, config = start.config.max_position_embeddings, copy.deepcopy(start.config)
    sources = _sources(start.processor.tokenizer, new, config.vocab_size)
    ids, starts = (
        torch.tensor([i for part in sources for i in part]),
        torch.tensor([0, *map(len, sources[:-1])]).cumsum(0),
    )

    def rebuilt(table: torch.Tensor) -> torch.Tensor:
        rows = torch.nn.functional.embedding_bag(ids.clamp(max=len(table) - 1), table.view(len(table), -1), starts)
        return rows.view(-1, *table.shape[1:])

    state = {key: rebuilt(value) if key.endswith(BY_WORD) else value for key, value in start.state.items()}
    config.update({"vocab_size": len(sources), "pad_token_id": new.pad_token_id, "mask_token_id": new.mask_token_id})
    if config.is_grounded:
        rows = state[VOCABULARY_ROWS]
        state[VOCABULARY_ROWS] = torch.tensor(
            [int(rows[old[0]]) if len(old) == 1 and old[0] < len(rows) else 0 for old in sources]
        )
        config.entries["grounding"]["tokens"] = len(sources)
    own = start.processor
    processor = UniterProcessor(new, own.extractor, aligned=own.aligned, preferred=own.preferred)
    return replace(start, config=config, state=state, processor=processor)


def _sources(old: PreTrainedTokenizerBase, new: PreTrainedTokenizerBase, rows: int) -> list[list[int]]:
    known = {token: index for token, index in old.get_vocab().items() if index < rows}
    known |= {getattr(new, role): index for role in ROLES if (index := getattr(old, f"{role}_id")) is not None}
    tokens = new.convert_ids_to_tokens(list(range(max(new.get_vocab().values()) + 1)))
    logger.info(
        "The model knows %d of the tokenizer's %d tokens.", sum(token in known for token in tokens), len(tokens)
    )

    def spelling(token: str | None) -> list[int]:
        text = new.convert_tokens_to_string([token]).removeprefix("##") if token else ""
        return old(text, add_special_tokens=False)["input_ids"] or [old.unk_token_id or 0]

    return [[known[token]] if token in known else spelling(token) for token in tokens]
