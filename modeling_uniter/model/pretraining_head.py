"""The paper's five pre-training objectives, and a contrastive one."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import initialization
from transformers.activations import ACT2FN
from transformers.utils import ModelOutput, can_return_tuple

from .configuration_uniter import UniterConfig
from .shortlist import CONTRASTIVE_TEMPERATURE, UniterWithShortlist, contrastive_loss, mean_state, regions_of, text_of
from .task_model import IGNORED, mean_or_zero, two_layer_head
from .transport import word_region_alignment
from .uniter_model import UniterModel, real_slots, word_slots

REGION_OBJECTIVES = ("mrfr", "mrc", "mrc_kl")
OBJECTIVES = ("itm", "mlm", *REGION_OBJECTIVES, "itc")


@dataclass
class UniterPreTrainingOutput(ModelOutput):
    loss: torch.Tensor | None = None
    logits: torch.Tensor | None = None  # B,2 for ITM; B,B for ITC; otherwise a row for each masked position
    wra_distance: torch.Tensor | None = None  # B, for ITM with labels and a non-zero `wra_weight`
    hidden_states: tuple[torch.Tensor, ...] | None = None
    attentions: tuple[torch.Tensor, ...] | None = None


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

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return functional.linear(self.net(states), self.weight.T, self.bias)


class UniterForPreTraining(UniterWithShortlist):
    """UNITER with the heads of every pre-training objective. One call runs one objective."""

    tasks = ("pretrain", "vcr-pretrain")
    _auto_class = "AutoModelForPreTraining"
    _tied_weights_keys = {
        "cls.predictions.decoder.weight": "uniter.embeddings.word_embeddings.weight",
        "feat_regress.weight": "uniter.img_embeddings.img_linear.weight",
    }

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        size = config.hidden_size
        self.uniter = UniterModel(config)
        self.cls = nn.ModuleDict({"predictions": UniterWordPredictions(config)})
        self.feat_regress = UniterFeatureRegression(config)
        self.region_classifier = nn.ModuleDict({"net": two_layer_head(config, size, size, config.num_region_classes)})
        self.itm_output = nn.Linear(size, 2)
        if config.linear_path:
            self.add_linear_path(config)
        self.post_init()

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, UniterWordPredictions | UniterFeatureRegression):
            initialization.zeros_(module.bias)
        if isinstance(module, UniterFeatureRegression):
            initialization.normal_(module.weight, std=self.config.initializer_range)

    def _adjust_bias(self, tied: nn.Module, source: Any) -> None:
        """Transformers fits a tied layer's bias to its weight's rows, but the regression weight is transposed."""
        if not isinstance(tied, UniterFeatureRegression):
            super()._adjust_bias(tied, source)

    def get_output_embeddings(self) -> Any:
        return self.cls["predictions"].decoder

    def set_output_embeddings(self, decoder: nn.Linear) -> None:
        head: Any = self.cls["predictions"]
        head.decoder = decoder
        head.bias = nn.Parameter(functional.pad(head.bias.detach(), (0, len(decoder.weight) - len(head.bias))))

    def count_loss_terms(self, batch: Mapping[str, Any]) -> int:
        """How many terms the loss averages over. Splitting a batch exactly needs this."""
        if batch["objective"] in REGION_OBJECTIVES:
            return int(batch["masked_regions"].sum())
        return len(batch["labels"]) if batch["objective"] == "itc" else int((batch["labels"] != IGNORED).sum())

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
        region_labels: torch.Tensor | None = None,
        objective: str = "itm",
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        inputs_embeds: torch.Tensor | None = None,
    ) -> UniterPreTrainingOutput:
        """The inputs of `UniterModel`, and:

        Args:
            objective: "itm" (matching, plus `config.wra_weight` times word-region alignment), "mlm" (masked words),
                "mrfr", "mrc" or "mrc_kl" (the features, class or class distribution of `masked_regions`), or "itc"
                (each text against each photo of the batch, with the encoder run on either alone).
            labels: For "itm", B with 1 for a true pair. For "mlm", B,T with -100 at unmasked positions; without
                them, the logits cover the `[MASK]` tokens. For "itc", B,B with 1 where a text (row) fits a photo.
            region_labels: For "mrc" and "mrc_kl", B,K,C detector probabilities.
        """
        words = word_slots(input_ids, inputs_embeds)
        _check_objective(objective, input_ids if labels is None else words, region_features, masked_regions, labels)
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
        if objective == "itc":
            texts, photos = (mean_state(self.uniter, part(inputs)) for part in (text_of, regions_of))
            logits = texts @ photos.T / CONTRASTIVE_TEMPERATURE
            return UniterPreTrainingOutput(None if labels is None else contrastive_loss(logits, labels), logits)
        asked = {"output_attentions": output_attentions, "output_hidden_states": output_hidden_states}
        encode: Any = partial(self.uniter.__call__, **inputs, **asked, return_dict=True)
        loss = distance = None
        if objective == "mlm":
            chosen: Any = input_ids == self.config.mask_token_id if labels is None else labels != IGNORED
            regions = 0 if region_features is None else region_features.shape[1]
            encoded = encode(wanted_states=functional.pad(chosen, (0, regions)))
            logits = self.cls["predictions"](encoded.text_hidden_state[chosen])
            if labels is not None:
                loss = mean_or_zero(functional.cross_entropy(logits.float(), labels[chosen], reduction="none"))
        elif objective == "itm":
            aligns = labels is not None and words is not None and region_features is not None
            encoded = encode(wanted_states=aligns and bool(self.config.wra_weight))
            logits = self.itm_output(encoded.pooler_output)
            if labels is not None:
                loss = functional.cross_entropy(logits.float(), labels)
                if aligns and self.config.wra_weight:
                    states = (encoded.text_hidden_state, encoded.region_hidden_state)
                    distance = word_region_alignment(*states, attention_mask, region_mask).distance
                    loss = loss + self.config.wra_weight * torch.where(labels == 1, distance, -distance).mean()
        else:
            assert masked_regions is not None and region_features is not None
            chosen = masked_regions.bool() & real_slots(region_mask, region_features)
            encoded = encode(wanted_states=functional.pad(chosen, (0 if words is None else words.shape[1], 0)))
            targets = region_features if objective == "mrfr" else region_labels
            head = self.feat_regress if objective == "mrfr" else self.region_classifier["net"]
            logits = head(encoded.region_hidden_state[chosen])
            if targets is not None:
                loss = _region_loss(objective, logits.float(), targets[chosen].float())
        return UniterPreTrainingOutput(loss, logits, distance, encoded.hidden_states, encoded.attentions)


def _check_objective(objective: str, input_ids: Any, features: Any, masked_regions: Any, labels: Any) -> None:
    if objective not in OBJECTIVES:
        raise ValueError(f"There is no objective '{objective}'. Choose from {', '.join(OBJECTIVES)}.")
    if objective in REGION_OBJECTIVES and (features is None or masked_regions is None):
        raise ValueError(f"The objective '{objective}' needs `region_features` and `masked_regions`.")
    if objective == "mlm" and (input_ids is None or (labels is not None and labels.shape != input_ids.shape)):
        raise ValueError("The objective 'mlm' needs `input_ids`, and `labels` of the same shape.")
    if objective == "itc" and (features is None or (labels is not None and labels.shape != (len(features),) * 2)):
        raise ValueError("The objective 'itc' needs text and regions, and takes `labels` of shape (batch, batch).")
    if objective == "itm" and labels is not None and labels.ndim != 1:
        raise ValueError("The objective 'itm' takes one label for each pair. For masked words pass objective='mlm'.")


def _region_loss(objective: str, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    if logits.shape != targets.shape:
        raise ValueError(f"`region_labels` have {targets.shape[-1]} classes, but the model has {logits.shape[-1]}.")
    if objective == "mrfr":
        return mean_or_zero((logits - targets).square())
    if objective == "mrc":
        best_object = targets[:, 1:].argmax(1) + 1  # never the background
        return mean_or_zero(functional.cross_entropy(logits, best_object, reduction="none"))
    # A mean over classes as well as regions, as in the original, so this loss is C times smaller than a KL.
    return mean_or_zero(functional.kl_div(logits.log_softmax(1), targets, reduction="none"))
