"""NLVR2: is a sentence true of two photos?"""

import torch
from torch import nn
from torch.nn import functional

from .configuration_uniter import UniterConfig
from .task_model import Inputs, UniterTaskModel, is_region_input, is_text_input, words_in
from .uniter_model import REGION_TYPE, UniterModelOutput, real_slots


class UniterAttentionPool(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.fc = nn.Sequential(nn.Linear(config.hidden_size, 1), nn.ReLU())
        self.dropout = nn.Dropout(config.attention_probs_dropout_prob)

    def forward(self, states: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        weights = self.fc(states).masked_fill(~real[..., None], -torch.inf).softmax(1)
        return (self.dropout(weights) * states).sum(1)


class UniterForVisualReasoning(UniterTaskModel):
    """Text is B,T and regions are B,2,K,…; `logits` are B,2 and `labels` B, with 1 for true.

    `config.reasoning_head` picks "triplet" (one row with both photos), "pair" (one row for each) or "pair-biattn"
    (the two rows then attend to each other). Hidden states of the pair variants have 2B rows.
    """

    tasks = ("nlvr2",)
    num_types = 3
    new_type_source = REGION_TYPE

    def add_head(self, config: UniterConfig) -> None:
        size = config.hidden_size
        if config.reasoning_head == "pair-biattn":
            self.attn1, self.attn2 = (
                nn.MultiheadAttention(
                    size, config.num_attention_heads, config.attention_probs_dropout_prob, batch_first=True
                )
                for _ in range(2)
            )
            self.fc = nn.Sequential(nn.Linear(2 * size, size), nn.ReLU(), nn.Dropout(config.hidden_dropout_prob))
            self.attn_pool = UniterAttentionPool(config)
        self.nlvr2_output = nn.Linear(size if config.reasoning_head == "triplet" else 2 * size, 2)

    def score(self, inputs: Inputs) -> tuple[torch.Tensor, UniterModelOutput]:
        features = inputs.get("region_features")
        if features is None or features.ndim != 4 or features.shape[1] != 2:
            raise ValueError("This head needs two photos: `region_features` of shape (batch, 2, regions, D).")
        words = words_in(inputs).repeat_interleave(2, dim=0)
        types = torch.tensor([[REGION_TYPE], [self.config.second_image_type]], device=features.device)
        inputs = {"region_type_ids": types.expand(features.shape[:3])} | inputs

        if self.config.reasoning_head == "triplet":
            regions = {name: value.flatten(1, 2) for name, value in inputs.items() if is_region_input(name)}
            encoded = self.uniter(**(inputs | regions), wanted_states=False)
            return self.nlvr2_output(encoded.pooler_output), encoded

        regions = {name: value.flatten(0, 1) for name, value in inputs.items() if is_region_input(name)}
        text = {name: value.repeat_interleave(2, dim=0) for name, value in inputs.items() if is_text_input(name)}
        encoded = self.uniter(**(inputs | regions | text), wanted_states=self.config.reasoning_head != "pair")
        if self.config.reasoning_head == "pair":
            return self.nlvr2_output(encoded.pooler_output.unflatten(0, (-1, 2)).flatten(1)), encoded
        real = torch.cat([words, real_slots(regions.get("region_mask"), regions["region_features"])], dim=1)
        return self.nlvr2_output(self._cross_attend(encoded.last_hidden_state, real)), encoded

    def _cross_attend(self, states: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        """2B,L,H rows to B,2H: each photo's row attends to the other's and is pooled."""
        pooled = []
        for side, attention in enumerate((self.attn1, self.attn2)):
            own, other = states[side::2], states[1 - side :: 2]
            seen, _ = attention(own, other, other, key_padding_mask=~real[1 - side :: 2], need_weights=False)
            pooled.append(self.attn_pool(self.fc(torch.cat([seen, own], dim=2)), real[side::2]))
        return torch.cat(pooled, dim=1)

    def task_loss(self, logits: torch.Tensor, labels: torch.Tensor, inputs: Inputs) -> torch.Tensor:
        return functional.cross_entropy(logits, labels.long())
