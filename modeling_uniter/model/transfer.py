"""Filling a model from weights that were saved for another head, or for smaller tables."""

from collections.abc import Iterable, Mapping
from itertools import chain

import torch

from .linear_path import SentenceEncoder
from .modeling_uniter import TYPE_TABLE, WORD_TABLES, UniterPreTrainedModel

REGION_PROJECTION = "uniter.img_embeddings.img_linear.weight"
SENTENCES = f"{SentenceEncoder.name}."
_ANSWER_TABLES = ("vqa_output.3.weight", "vqa_output.3.bias", "answer_vectors.vectors", "answer_vectors.priors")


@torch.no_grad()
def transfer_weights(state: Mapping[str, torch.Tensor], model: UniterPreTrainedModel) -> list[str]:
    """Copy what fits. Returns the names of the parameters that are new, in whole or in their last rows."""
    new = []
    # A tied weight comes once, under its name in the encoder.
    for name, parameter in chain(model.named_parameters(), model.named_buffers()):
        stored = state.get(name)
        if stored is None and name.startswith(SENTENCES):  # a copy of the encoder as the checkpoint has it
            source = model.uniter.get_parameter(name.removeprefix(SENTENCES))
            parameter.copy_(source if source.shape == parameter.shape else 0)
            continue
        if stored is not None and name == f"{SENTENCES}embeddings.word_embeddings.weight":
            stored = SentenceEncoder.resized(stored, len(parameter))
        if stored is not None and stored.shape == parameter.shape:
            parameter.copy_(stored)
            continue
        new.append(name)
        if stored is None or stored.shape[1:] != parameter.shape[1:] or len(stored) > len(parameter):
            continue
        if name == TYPE_TABLE:
            parameter.copy_(model.grown_type_table(stored, len(parameter)))
        elif name in WORD_TABLES:
            parameter[: len(stored)] = stored
        elif name in _ANSWER_TABLES and model.config.is_aligned:  # a new answer starts as a rare one
            parameter[: len(stored)] = stored
            parameter[len(stored) :] = stored.median() if stored.ndim == 1 else 0
    model.start_head(new)
    return new


def summarise_weights(names: Iterable[str]) -> str:
    """Parameter names as a short list of the modules that they belong to."""

    def module(name: str) -> str:
        parts = name.split(".")
        return ".".join(parts[: 3 if name.startswith("uniter.embeddings") else 2 if parts[0] == "uniter" else 1])

    return ", ".join(dict.fromkeys(map(module, names)))
