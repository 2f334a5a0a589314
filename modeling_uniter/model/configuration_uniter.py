"""UNITER's configuration."""

import os
import zlib
from typing import Any, Self, TypedDict

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig

CHECKPOINT_FORMAT_VERSION = 3
REASONING_HEADS = ("triplet", "pair", "pair-biattn")
REFERRING_LOSSES = ("cls", "rank")
MATCHING_TASKS = ("pretrain", "vcr-pretrain", "retrieval")
UNNAMED_LABELS = ("LABEL_0", "LABEL_1")  # what Transformers gives a config that has none
PRESETS: dict[str, dict[str, int]] = {
    "base": {},
    "large": {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096},
}


class LinearPathEntry(TypedDict):
    classes: int  # detector classes that it reads, or 0


class ScoreWeightsEntry(TypedDict):
    encoder: float  # in the shortlist, of the encoder's cosine between a text and a photo, each run alone
    rerank: float  # of the joint score in re-ranking the shortlist


class MatcherEntry(TypedDict):
    answers: int  # the `labels_checksum` of the answers that it was fitted to


class ShortcutEntry(TypedDict):
    """It has no settings."""


class AlignedEntry(TypedDict):
    classes: list[str]  # the detector's, background first


class GroundingEntry(TypedDict):
    words: int  # that have a vector of the dual encoder's
    tokens: int  # of the vocabulary that they were chosen from


class Additions(TypedDict, total=False):
    """What a model has that the paper's lacks."""

    aligned: AlignedEntry
    grounding: GroundingEntry
    linear_path: LinearPathEntry
    score_weights: ScoreWeightsEntry
    matcher: MatcherEntry
    shortcut: ShortcutEntry


@strict
class UniterConfig(PreTrainedConfig):
    """The defaults are UNITER-base.

    Args:
        vocab_size, hidden_size, num_hidden_layers, num_attention_heads, intermediate_size, hidden_act,
            hidden_dropout_prob, attention_probs_dropout_prob, max_position_embeddings, type_vocab_size,
            initializer_range, layer_norm_eps, pad_token_id, mask_token_id, tie_word_embeddings: As in BERT.
        region_feature_size: Width of a region's feature vector.
        num_region_classes: Detector classes, background (class 0) included.
        format_version: Of the checkpoint format. An earlier one is migrated as it is read.
        task: The registry name of the task that the checkpoint was trained for.
        training_inputs: How training fed the model: its columns and its choice of regions.
        converted: The weights descend from the original release, so training adds nothing to them unless asked.
        additions: An entry for each addition to the paper's model, as `Additions` types them.
        wra_weight: Weight of word-region alignment in the ITM loss.
        margin: Margin of the ranking losses of retrieval and referring expressions.
        num_hard_negatives: Retrieval trains on this many best-scoring negatives of each group; 0 uses them all.
        reasoning_head: How NLVR2's two images meet: "triplet", "pair" or "pair-biattn".
        second_image_type: The region type of NLVR2's second image; 1 leaves the two images alike.
        referring_layers: Layers in the referring-expression head, 1 or 2.
        referring_loss: "cls" (cross-entropy over regions) or "rank" (hinge against one wrong region).
        hard_ratio: How often the "rank" loss takes the best-scoring wrong region instead of a random one.
        label_smoothing: The share of a label that the loss spreads over all labels. It is not saved with a model.
        label_offsets: What the loss adds to each label's logit, so that rare labels learn higher ones. Not saved.
        idle_gradients: Weights that a step leaves idle get a gradient of zero, as DDP needs. Not saved either.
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
    additions: dict | None = None

    wra_weight: float | int = 0.1
    margin: float | int = 0.2
    num_hard_negatives: int = 0
    reasoning_head: str = "pair-biattn"
    second_image_type: int = 2
    referring_layers: int = 1
    referring_loss: str = "cls"
    hard_ratio: float | int = 0.3
    label_smoothing: float | int = 0.0
    label_offsets: list[float] | None = None
    idle_gradients: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        # Checked here because errors from `strict` validators are not ValueErrors.
        if self.format_version > CHECKPOINT_FORMAT_VERSION:
            raise ValueError(
                f"This checkpoint has format {self.format_version}, and this release reads up to "
                f"{CHECKPOINT_FORMAT_VERSION}. Upgrade modeling_uniter."
            )
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(f"hidden_size {self.hidden_size} must be a multiple of {self.num_attention_heads} heads.")
        choices: dict[str, tuple[object, ...]] = {
            "reasoning_head": REASONING_HEADS,
            "second_image_type": (1, 2),
            "referring_layers": (1, 2),
            "referring_loss": REFERRING_LOSSES,
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {allowed}, not {getattr(self, name)!r}.")
        self._migrate_format_1(kwargs)
        super().__post_init__(**kwargs)
        self.architectures: list[str] = self.architectures or []  # `from_config` looks here to pick among our heads

    def _migrate_format_1(self, stored: dict[str, Any]) -> None:
        """Its additions were flat fields, and heads of a fixed width kept whatever labels their start had."""
        additions, classes = self.entries.copy(), stored.pop("linear_classes", 0)
        encoder, rerank = stored.pop("encoder_weight", 0.0), stored.pop("rerank_weight", 0.0)
        if stored.pop("linear_path", False):
            additions["linear_path"] = {"classes": classes}
        if encoder or rerank:
            additions["score_weights"] = {"encoder": encoder, "rerank": rerank}
        if stored.pop("answer_matcher", False):
            additions["matcher"] = {"answers": self.labels_checksum}
        if stored.pop("vqa_shortcut", False):
            additions["shortcut"] = {}
        is_fixed = self.task in (*MATCHING_TASKS, "referring") or (self.task == "nlvr2" and len(self.labels) != 2)
        if self.format_version == 1 and is_fixed:
            self.update(dict.fromkeys(("id2label", "label2id", "problem_type")))
        self.additions, self.format_version = dict(additions), CHECKPOINT_FORMAT_VERSION

    @property
    def entries(self) -> Additions:
        """`additions` with their types, which `strict` cannot declare."""
        return Additions(**self.additions or {})

    @property
    def is_aligned(self) -> bool:
        """It descends from the starter, and reads a dual encoder's vectors."""
        return "aligned" in self.entries

    @property
    def is_grounded(self) -> bool:
        """It reads a sentence's claims, which the first starter and its descendants do not."""
        return "grounding" in self.entries

    @property
    def labels(self) -> tuple[str, ...]:
        names: dict[int | str, str] = self.id2label or {}
        return tuple(names[index] for index in sorted(names, key=int)) or UNNAMED_LABELS

    @property
    def labels_checksum(self) -> int:
        return zlib.crc32("\n".join(map(str, self.labels)).encode())

    @property
    def has_labels(self) -> bool:
        """False while they are as Transformers leaves them. A head then has the paper's outputs."""
        return self.labels != UNNAMED_LABELS or self.problem_type is not None

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """A model that is being saved may have left work that must be done before its files are uploaded."""
        if work := self.__dict__.pop("before_saving", None):
            work()
        super().save_pretrained(save_directory, *args, **kwargs)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Given labels, the Auto class makes a classifier of a starter that only ranks or points."""
        count = kwargs.get("num_labels") or len(kwargs.get("id2label") or ())
        if count > 1 and (stored := cls(**config_dict)).is_aligned and not stored.has_labels:
            config_dict = config_dict | {"architectures": []}
        return super().from_dict(config_dict, **kwargs)

    @classmethod
    def from_preset(cls, name: str, **changes: Any) -> Self:
        """The paper's "base" or "large" size."""
        if name not in PRESETS:
            raise ValueError(f"There is no preset '{name}'. Choose from {', '.join(PRESETS)}.")
        return cls(**(PRESETS[name] | changes))
