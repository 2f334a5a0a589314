"""An option to its type, whether it came as a flag, in a file or as a keyword."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError
from ruamel.yaml import YAML, YAMLError

from .errors import UserError, refusals_as_mistakes


def typed(name: str, value: object, kind: Any) -> Any:
    """`value` as the type or `Annotated` type `kind`."""
    try:
        return TypeAdapter(kind, config=ConfigDict(arbitrary_types_allowed=True)).validate_python(value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        raise UserError(f"{name} cannot be {value!r:.80}: {reason}.") from None


def typed_options(options: Mapping[str, object], kinds: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """The options under their own names and types. None means not given, and stays."""
    checked: dict[str, Any] = {}
    for written, value in options.items():
        if (name := str(written).strip().lower().replace("-", "_")) not in kinds:
            guesses = "".join(f" Did you mean `{guess}`?" for guess in difflib.get_close_matches(name, kinds, n=1))
            raise UserError(f"{origin}: there is no option `{written}`.{guesses}")
        if name in checked:
            raise UserError(f"{origin}: `{name}` is given twice. Remove one.")
        checked[name] = None if value is None else typed(f"{origin}: `{written}`", value, kinds[name])
    return checked


def read_options(path: Path) -> dict[str, Any]:
    """A YAML or JSON mapping. YAML 1.2 reads `no`, `0100` and `1e3` as they look, and refuses a duplicate key."""
    with refusals_as_mistakes(f"{path} is not valid YAML or JSON", (YAMLError, RecursionError, ValueError)):
        options = YAML(typ="safe", pure=True).load(path)
    if not isinstance(options, dict):
        raise UserError(f"{path} must map option names to values, such as `learning_rate: 1e-4`.")
    return options
