"""A BERT-architecture text model's weights under UNITER's names."""

import torch
from transformers import AutoModel, AutoModelForMaskedLM, AutoTokenizer, PreTrainedConfig

from ..model.configuration_uniter import UniterConfig
from ..processing.processing_uniter import UniterProcessor
from ..processing.vocabulary import require_own_tokenizer
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from .checkpoint import Checkpoint, State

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
