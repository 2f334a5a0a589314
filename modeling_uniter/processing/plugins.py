"""Things by name, to which installed packages add their own."""

import logging
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.metadata import entry_points
from typing import TypeVar

from .errors import UserError

logger = logging.getLogger(__name__)

T = TypeVar("T")
GROUP = "modeling_uniter.plugins"


def plugin_names() -> list[str]:
    """The names of the entry points, without importing anything."""
    return sorted(entry_points(group=GROUP).names)


@cache
def load_plugins() -> None:
    """Import each plugin, which registers what it adds. A broken one must not stop those who do not use it."""
    for plugin in entry_points(group=GROUP):
        try:
            plugin.load()
        except Exception:
            logger.exception("The plugin %s cannot be loaded. Repair or uninstall it.", plugin.value)


class Registry(Mapping[str, T]):
    """Plugins load when it is first read, so that importing the package does not wait for them."""

    def __init__(self, kind: str, built_in: Mapping[str, T]) -> None:
        self.kind, self._built_in, self._entries = kind, set(built_in), dict(built_in)

    def add(self, name: str, entry: T) -> None:
        """A user's entry may be given again, as a notebook's cell does. Checkpoints rely on the built-in ones."""
        if name in self._built_in:
            raise UserError(f"The {self.kind} '{name}' is built in. Give yours another name.")
        self._entries[name] = entry

    def named(self, name: str) -> T:
        if name not in self:
            choices = ", ".join(self)
            raise UserError(f"There is no {self.kind} '{name}'. Choose from {choices}, or install its plugin.")
        return self[name]

    def __getitem__(self, name: str) -> T:
        if name not in self._built_in:
            load_plugins()
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        load_plugins()
        return iter(list(self._entries))

    def __len__(self) -> int:
        load_plugins()
        return len(self._entries)
