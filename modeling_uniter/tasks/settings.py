"""How a task declares an option of its own, and those that several tasks share."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from ..runtime.options import Share

Settings = Mapping[str, Any]


class Setting(NamedTuple):
    """An option of a task: a flag, a recipe's key and a keyword alike.

    It goes to the collator's or the config's field of the same name, and to `Task.configure`.

    Args:
        kind: Its type, which may be any that pydantic validates.
        help: What `--help` says of it.
        is_addition: It switches on something that the paper lacks.
    """

    kind: object
    help: str
    is_addition: bool = False


COMMON_SETTINGS = {
    "hidden_dropout_prob": Setting(Share, "dropout on states"),
    "attention_probs_dropout_prob": Setting(Share, "dropout on attention weights"),
    "num_hidden_layers": Setting(PositiveInt, "keep only the start's first so many layers"),
    "max_train_tokens": Setting(PositiveInt, "leave texts with more tokens out of training"),
}
ANCHORED_START = Setting(bool, "fit newly initialised weights to the data before training", is_addition=True)
GROUNDING = Setting(bool, "give a text model the starter's binding of words to `aligned` regions", is_addition=True)
HARD_NEGATIVE_RATE = Setting(Share, "share of wrong photos that are look-alikes of the right one", is_addition=True)
LINEAR_STEPS = Setting(NonNegativeInt, "updates that fit the shortlist's linear path; 0 for none", is_addition=True)
MARGIN = Setting(NonNegativeFloat, "margin of the ranking loss")
