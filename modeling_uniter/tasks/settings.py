"""Options that belong to tasks rather than to the training loop."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..model.configuration_uniter import REASONING_HEADS, REFERRING_LOSSES
from ..model.pretraining_head import OBJECTIVES
from ..runtime.errors import UserError

Settings = Mapping[str, Any]
PROBLEM_TYPES = ("single_label_classification", "multi_label_classification", "regression")


def _bounded(kind: type, low: float, high: float | None = None) -> Callable[[Any], Any]:
    def parse(value: Any) -> Any:
        number = kind(str(value))
        if not low <= number <= (number if high is None else high):
            raise UserError(f"it must be at least {low}" if high is None else f"it must be between {low} and {high}")
        return number

    return parse


def _one_of(*allowed: Any) -> Callable[[Any], Any]:
    def parse(value: Any) -> Any:
        for choice in allowed:
            if str(value).casefold() == str(choice).casefold():
                return choice
        raise UserError(f"it must be one of {', '.join(map(str, allowed))}")

    return parse


def parse_mix(value: Any) -> dict[str, float]:
    """Objectives with their ratios, from a mapping, a list of names or text such as `itm=2,mlm=2,mrfr`."""
    if not isinstance(value, Mapping):
        parts = value.replace(",", " ").split() if isinstance(value, str) else value
        value = {name: ratio or 1 for name, _, ratio in (part.partition("=") for part in parts)}
    ratios = {_one_of(*OBJECTIVES)(name.replace("-", "_")): _bounded(float, 0)(ratio) for name, ratio in value.items()}
    if not any(ratios.values()):
        raise UserError("at least one objective needs a ratio above 0")
    return {name: ratio for name, ratio in ratios.items() if ratio}


def parse_switch(value: Any) -> bool:
    """COCO writes 0 and 1, which pandas makes 0.0 and 1.0 in a column with a gap."""
    word = str(value).strip().casefold().removesuffix(".0")
    if word not in ("true", "yes", "1", "false", "no", "0"):
        raise UserError("it must be true or false, yes or no, or 1 or 0")
    return word in ("true", "yes", "1")


_share = _bounded(float, 0, 1)


@dataclass(frozen=True)
class Setting:
    parse: Callable[[Any], Any]
    help: str


# A setting goes to the collator's field or the config's field of the same name; the task or the run reads the rest.
SETTINGS = {
    "hidden_dropout_prob": Setting(_share, "dropout on states"),
    "attention_probs_dropout_prob": Setting(_share, "dropout on attention weights"),
    "max_train_tokens": Setting(_bounded(int, 1), "leave texts with more tokens out of training"),
    "anchored_start": Setting(parse_switch, "fit newly initialised weights to the data before training"),
    "centred_boxes": Setting(parse_switch, "start a new box term centred and at full size, where places matter"),
    "objectives": Setting(parse_mix, "objectives and their ratios, such as itm=2,mlm=2,mrfr=1,mrc_kl=1"),
    "word_mask_rate": Setting(_share, "share of words to mask"),
    "region_mask_rate": Setting(_share, "share of regions to mask"),
    "joint_masking": Setting(parse_switch, "mask words and regions together, as in the paper's ablation"),
    "negative_rate": Setting(_share, "share of ITM pairs that are mismatched"),
    "swap": Setting(_one_of("image", "text", "either"), "what an ITM negative replaces: image, text or either"),
    "hard_negative_rate": Setting(_share, "share of wrong photos that are drawn from the right one's look-alikes"),
    "linear_steps": Setting(_bounded(int, 0), "updates that fit the shortlist's linear path first; 0 for none"),
    "all_pairs": Setting(parse_switch, "evaluate by scoring every pair jointly, even if there is a shortlist"),
    "wra_weight": Setting(_bounded(float, 0), "weight of word-region alignment in ITM"),
    "num_negatives": Setting(_bounded(int, 1), "wrong photos, and wrong captions, drawn for each pair"),
    "num_hard_negatives": Setting(_bounded(int, 0), "train on only this many best-scoring ones of each kind"),
    "margin": Setting(_bounded(float, 0), "margin of the ranking loss"),
    "answers": Setting(
        lambda value: value, "the answer list: a JSON list or map, or a text file with one on each line"
    ),
    "max_answers": Setting(_bounded(int, 1), "most answers in a list built from the data"),
    "min_answer_count": Setting(_bounded(int, 1), "questions that an answer needs to enter that list"),
    "vqa_shortcut": Setting(parse_switch, "add a second head that reads the embeddings, for small training sets"),
    "answer_epochs": Setting(_bounded(int, 0), "epochs that fit a head on the checkpoint's linear path; 0 for none"),
    "reasoning_head": Setting(_one_of(*REASONING_HEADS), " or ".join(REASONING_HEADS)),
    "second_image_type": Setting(_one_of(1, 2), "region type of the second photo, 1 or 2"),
    "referring_layers": Setting(_one_of(1, 2), "layers in the head, 1 or 2"),
    "referring_loss": Setting(_one_of(*REFERRING_LOSSES), " or ".join(REFERRING_LOSSES)),
    "hard_ratio": Setting(_share, "how often the rank loss takes the best-scoring wrong region"),
    "problem_type": Setting(_one_of(*PROBLEM_TYPES), f"{', '.join(PROBLEM_TYPES)}; by default told from the labels"),
}
COMMON_SETTINGS = ("hidden_dropout_prob", "attention_probs_dropout_prob", "max_train_tokens")


def parse_setting(name: str, value: Any) -> Any:
    try:
        return SETTINGS[name].parse(value)
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{name} cannot be {value!r}: {error}.") from error
