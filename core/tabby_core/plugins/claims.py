"""Settles which plugin has a name that several claim.

A third-party plugin overrides a bundled one, and both override a plugin or a route that has asked to give way.
"""

import logging

from tabby_core.api import SetupError
from tabby_core.plugins.plugin import Plugin

logger = logging.getLogger(__name__)

THIRD_PARTY, BUILT_IN, GIVING_WAY = range(3)


def precedence(plugin: Plugin, gives_way: bool = False) -> int:
    """Return a key that sorts claims, strongest first."""
    if gives_way or plugin.gives_way:
        return GIVING_WAY
    return BUILT_IN if plugin.is_bundled else THIRD_PARTY


class Claims:
    """The owner of each name of each kind. Plugins must claim in the order of `precedence`."""

    def __init__(self, allow_clashes: bool) -> None:
        self.allow_clashes = allow_clashes  # a clash then marks the later plugin as failed, and raises nothing
        self._owners: dict[tuple[str, str], Plugin] = {}
        self._reported: set[str] = set()

    def claim(self, plugin: Plugin, kind: str, name: str, *, listed: bool = True, gives_way: bool = False) -> bool:
        """Claim a name of one kind, such as the format `hermes`. Return False if an earlier claim overrides this one.

        Two third-party claims clash, which raises. If clashes are allowed, the later plugin gets an error but its claim
        counts. A `listed` name is added to `plugin.provides`, which `tabby-core plugins` shows.
        """
        owner = self._owners.setdefault((kind, name.lower()), plugin)
        if owner is not plugin:
            if precedence(plugin, gives_way) != THIRD_PARTY:
                self._report(f"The {kind} '{name}' of '{owner}' overrides that of '{plugin}'")
                return False
            clash = f"'{owner}' and '{plugin}' both claim the {kind} '{name}'; leave one out: --plugins -{plugin}"
            if not self.allow_clashes:
                raise SetupError(clash)
            plugin.error = plugin.error or clash
        if listed:
            plugin.provides.append(f"{kind} {name}")
        return True

    def release(self, kind: str) -> None:
        for (claimed_kind, name), owner in list(self._owners.items()):
            if claimed_kind == kind:
                owner.provides = [item for item in owner.provides if not item.startswith(f"{kind} ")]
                del self._owners[kind, name]

    def _report(self, sentence: str) -> None:
        if sentence not in self._reported:
            self._reported.add(sentence)
            logger.info("%s", sentence)
