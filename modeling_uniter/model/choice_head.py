"""Multiple choice, VCR included: each choice is judged right or wrong on its own."""

import torch
from torch import nn
from torch.nn import functional
from transformers.utils import add_end_docstrings, can_return_tuple

from .configuration_uniter import UniterConfig
from .inputs import SHARED_ARGUMENTS, PhotoInputs, TextInputs
from .layers import two_layer_head
from .losses import PADDING_SCORE, softmax_loss
from .uniter_model import Batch, UniterClassifierOutput, UniterModel, UniterPreTrainedModel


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
