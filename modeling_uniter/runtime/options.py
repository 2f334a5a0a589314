"""An option to its type, whether it came as a flag, in a file or as a keyword."""

import difflib
import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError
from ruamel.yaml import YAML, YAMLError

from .errors import UserError, refusals_as_mistakes

Options = dict[str, Any]
Share = Annotated[float, Field(ge=0, le=1)]

MOST_VALUES = 1_000_000  # in a file: a few nested aliases can stand for billions
_RULES = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False, coerce_numbers_to_str=True)
_UNREADABLE = (YAMLError, RecursionError, ValueError, TypeError)


def one_of(*allowed: object) -> object:
    """The type of a choice, in any letter case."""
    spellings = {str(choice).casefold(): choice for choice in allowed}
    return Annotated[Literal[allowed], BeforeValidator(lambda value: spellings.get(str(value).casefold(), value))]


def typed(name: str, value: object, kind: object) -> Any:
    """`value` as the type or `Annotated` type `kind`."""
    # In a list, since a dataclass on its own would refuse the rules.
    adapter = TypeAdapter(list[kind], config=_RULES)  # type: ignore[valid-type]
    reasons = []
    for reading in _readings(value):
        try:
            (result,) = adapter.validate_python([reading])
        except ValidationError as error:
            reasons.append(error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input should", "it must"))
            continue
        if isinstance(result, bool) or not isinstance(reading, bool):
            return result
        reasons.append("it takes a value, and is not a switch")
    raise UserError(f"{name} cannot be {value!r:.80}: {reasons[0].rstrip('.')}.")


def _readings(value: object) -> Iterator[object]:
    """Text that does not fit as it stands, such as `1e3` for a whole number, is read as it would be in a file."""
    yield value
    if isinstance(value, os.PathLike | date):
        yield str(value)
    elif isinstance(value, str):
        with suppress(*_UNREADABLE):
            if (read := _read_yaml(value.strip())) is not None:
                yield read


def typed_options(options: Mapping[str, object], kinds: Mapping[str, object], origin: str) -> Options:
    """The options under their own names and types. None means not given, and stays."""
    checked: Options = {}
    for written, value in options.items():
        if (name := option_name(written)) not in kinds:
            guesses = "".join(f" Did you mean `{guess}`?" for guess in difflib.get_close_matches(name, kinds, n=1))
            raise UserError(f"{origin}: there is no option `{written}`.{guesses}")
        if name in checked:
            raise UserError(f"{origin}: `{name}` is given twice. Remove one.")
        checked[name] = None if value is None else typed(f"{origin}: `{written}`", value, kinds[name])
    return checked


def option_name(written: object) -> str:
    return str(written).strip().lower().replace("-", "_").lstrip("_")


def read_options(path: Path) -> Options:
    """A YAML or JSON mapping. YAML 1.2 reads `no`, `0100` and `1e3` as they look, and refuses a duplicate key."""
    with refusals_as_mistakes(f"{path} is not valid UTF-8 YAML or JSON", _UNREADABLE):
        content = path.read_bytes()
        options = (
            json.loads(content, object_pairs_hook=_unique) if path.suffix.lower() == ".json" else _read_yaml(content)
        )
    if not isinstance(options, dict):
        raise UserError(f"{path} must map option names to values, such as `learning_rate: 1e-4`.")
    return options


def _unique(pairs: list[tuple[str, object]]) -> Options:
    if repeated := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise ValueError(f'found duplicate key "{repeated[0]}"')
    return dict(pairs)


def _read_yaml(content: str | bytes) -> object:
    document = YAML(typ="safe", pure=True).load(content)
    values = [document]
    for value in values:
        values.extend(value.values() if isinstance(value, dict) else value if isinstance(value, list) else ())
        if len(values) > MOST_VALUES:
            raise ValueError(f"it stands for over {MOST_VALUES:,} values")
    return document
