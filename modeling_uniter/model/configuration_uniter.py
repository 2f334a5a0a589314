"""UNITER's configuration."""

from typing import Any, Self

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig

CHECKPOINT_FORMAT_VERSION = 1
REASONING_HEADS = ("triplet", "pair", "pair-biattn")
REFERRING_LOSSES = ("cls", "rank")
NO_SHORTLIST = {"linear_path": False, "encoder_weight": 0.0, "rerank_weight": 0.0, "answer_matcher": False}
PRESETS: dict[str, dict[str, int]] = {
    "base": {},
    "large": {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096},
}


@strict
class UniterConfig(PreTrainedConfig):
    """The defaults are UNITER-base. Fields not listed here mean what they mean in `BertConfig`.

    Args:
        region_feature_size: Width of a region's feature vector.
        num_region_classes: Detector classes, background (class 0) included.
        task: The registry name of the task that the checkpoint was trained for.
        training_inputs: How training fed the model: its columns and its choice of regions.
        converted: The weights descend from the original release, so training adds nothing to them unless asked.
        wra_weight: Weight of word-region alignment in the ITM loss.
        margin: Margin of the ranking losses of retrieval and referring expressions.
        num_hard_negatives: Retrieval trains on this many best-scoring negatives of each group; 0 uses them all.
        linear_path: The model has linear maps from sentences and pooled regions, for retrieval's shortlist.
        linear_classes: Detector classes that those maps read, or 0.
        encoder_weight: Weight in the shortlist of the encoder's cosine between a text and a photo, each run alone.
        rerank_weight: Weight of the joint score in re-ranking the shortlist; 0 does not re-rank.
        answer_matcher: VQA's logits are averaged with those of a head on the linear path.
        vqa_shortcut: Add to VQA's logits those of a second head on the mean word and mean region embedding.
        reasoning_head: How NLVR2's two images meet: "triplet", "pair" or "pair-biattn".
        second_image_type: The region type of NLVR2's second image; 1 leaves the two images alike.
        referring_layers: Layers in the referring-expression head, 1 or 2.
        referring_loss: "cls" (cross-entropy over regions) or "rank" (hinge against one wrong region).
        hard_ratio: How often the "rank" loss takes the best-scoring wrong region instead of a random one.
    """

    model_type = "uniter"
    _auto_class = "AutoConfig"

    vocab_size: int = 28996
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: float | int = 0.1
    attention_probs_dropout_prob: float | int = 0.1
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    initializer_range: float = 0.02
    layer_norm_eps: float = 1e-12
    pad_token_id: int | None = 0
    mask_token_id: int | None = 103
    tie_word_embeddings: bool = True

    region_feature_size: int = 2048
    num_region_classes: int = 1601

    format_version: int = CHECKPOINT_FORMAT_VERSION
    task: str | None = None
    training_inputs: dict | None = None
    converted: bool = False
    wra_weight: float | int = 0.1
    margin: float | int = 0.2
    num_hard_negatives: int = 0
    linear_path: bool = False
    linear_classes: int = 0
    encoder_weight: float | int = 0.0
    rerank_weight: float | int = 0.0
    answer_matcher: bool = False
    vqa_shortcut: bool = False
    reasoning_head: str = "pair-biattn"
    second_image_type: int = 2
    referring_layers: int = 1
    referring_loss: str = "cls"
    hard_ratio: float | int = 0.3

    def __post_init__(self, **kwargs: Any) -> None:
        # Checked here because errors from `strict` validators are not ValueErrors.
        if self.format_version > CHECKPOINT_FORMAT_VERSION:
            raise ValueError(
                f"This checkpoint has format {self.format_version}, and this release reads up to "
                f"{CHECKPOINT_FORMAT_VERSION}. Upgrade modeling_uniter."
            )
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(f"hidden_size {self.hidden_size} must be a multiple of {self.num_attention_heads} heads.")
        choices: dict[str, tuple[Any, ...]] = {
            "reasoning_head": REASONING_HEADS,
            "second_image_type": (1, 2),
            "referring_layers": (1, 2),
            "referring_loss": REFERRING_LOSSES,
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {allowed}, not {getattr(self, name)!r}.")
        super().__post_init__(**kwargs)
        self.architectures: list[str] = self.architectures or []  # `from_config` looks here to pick among our heads

    @classmethod
    def from_preset(cls, name: str, **changes: Any) -> Self:
        """The paper's "base" or "large" size."""
        if name not in PRESETS:
            raise ValueError(f"There is no preset '{name}'. Choose from {', '.join(PRESETS)}.")
        return cls(**(PRESETS[name] | changes))
