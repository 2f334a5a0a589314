"""The paper's five pre-training objectives, and a contrastive one."""

from dataclasses import dataclass
from typing import Protocol, cast

import torch
from torch import nn
from torch.nn import functional
from transformers import initialization
from transformers.activations import ACT2FN
from transformers.utils import add_end_docstrings, can_return_tuple

from .configuration_uniter import UNNAMED_LABELS, UniterConfig
from .inputs import SHARED_ARGUMENTS, PhotoInputs, TextInputs
from .layers import two_layer_head, without_autocast
from .losses import CONTRASTIVE_TEMPERATURE, IGNORED, contrastive_loss, direction, mean_or_zero, softmax_loss
from .mounting import mounted
from .transport import word_region_alignment
from .uniter_model import Batch, HeadOutput, UniterModel, UniterPreTrainedModel

REGION_OBJECTIVES = ("mrfr", "mrc", "mrc_kl")
OBJECTIVES = ("itm", "mlm", *REGION_OBJECTIVES, "itc")
Asked = tuple[bool | None, bool | None]  # `output_attentions` and `output_hidden_states`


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
