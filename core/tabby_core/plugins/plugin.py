"""One plugin: importing it, calling its hooks, and saying why it failed."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any, TypeVar

import pluggy

from tabby_core.api import Backend, SearchProvider, SetupError
from tabby_core.api.hooks import Hooks

logger = logging.getLogger(__name__)

T = TypeVar("T")

GROUP = "tabby_core"
BUNDLED = "tabby-core"  # the distribution that has the core and the bundled plugins
SLOW_IMPORT_SECONDS = 1.0


@dataclass(eq=False)
class Plugin:
    """One entry point or object with hooks: what it provides, or why it failed to load."""

    name: str
    source: object  # an entry point, or an object with hooks
    package: str = ""
    version: str = ""
    required: bool = False  # its failure stops the program
    gives_way: bool = False  # it sets `tabby_gives_way`, so any other plugin may have its names
    import_seconds: float = 0.0
    error: str | None = None
    provides: list[str] = field(default_factory=list)
    checked_parts: list[Backend[Any] | SearchProvider] = field(default_factory=list)  # each may be `unavailable`
    # Each plugin has a manager of its own, so that its failure is its own.
    manager: pluggy.PluginManager = field(default_factory=lambda: pluggy.PluginManager(GROUP))

    def __str__(self) -> str:
        return f"{self.package}:{self.name}" if self.package else self.name

    @property
    def is_bundled(self) -> bool:
        return self.package == BUNDLED

    def load(self) -> None:
        self.manager.add_hookspecs(Hooks)
        started = time.perf_counter()
        try:
            module = self.source.load() if isinstance(self.source, metadata.EntryPoint) else self.source
            self.gives_way = getattr(module, "tabby_gives_way", False) is True
            self.manager.register(module)
            self.manager.check_pending()  # raises for a hook that `Hooks` lacks
            if not any(self.has_hook(hook) for hook in vars(Hooks) if hook.startswith("tabby_")):
                raise TypeError("it has no function marked with @hookimpl")
        except (Exception, SystemExit) as error:
            self.fail(error)
        self.import_seconds = time.perf_counter() - started
        if self.import_seconds > SLOW_IMPORT_SECONDS and not self.is_bundled:
            message = "Plugin '%s' took %.1f s to import, which delays every command. %s"
            advice = "It should import heavy libraries in the functions that need them."
            logger.warning(message, self, self.import_seconds, advice)

    def has_hook(self, hook: str) -> bool:
        return bool(getattr(self.manager.hook, hook).get_hookimpls())

    def call(self, hook: str, kind: type[T], **arguments: object) -> list[T]:
        """Call a hook and return its items, which must be of this kind. The items of a mapping are its pairs.

        A plugin that fails, or has failed, gives none. A `SetupError` is the operator's mistake, so it is passed on.
        """
        if self.error:
            return []
        items: list[Any] = []
        try:
            for result in getattr(self.manager.hook, hook)(**arguments):
                items.extend(result.items() if isinstance(result, Mapping) else result)
            for item in items:
                if not isinstance(item, kind):
                    raise TypeError(f"{hook} must return instances of {kind.__name__}, and returned {item!r:.80}")
        except SetupError:
            raise
        except (Exception, SystemExit) as error:
            self.fail(error)
            return []
        return items

    def fail(self, error: BaseException) -> None:
        self.error = _reason(error)
        if self.required:
            raise SetupError(f"plugin '{self}' failed to load: {self.error}") from error
        logger.warning("Plugin '%s' failed to load and is skipped: %s", self, self.error)


def installed_plugins() -> list[Plugin]:
    """Return a plugin for each entry point, in the order of their names. None is imported yet."""
    points = sorted(metadata.entry_points(group=GROUP), key=lambda point: point.name)
    # A distribution parses its metadata again for each field, and one may have dozens of entry points.
    distributions = {point.dist for point in points}
    packages = {dist: (dist.name, dist.version) if dist else ("", "") for dist in distributions}
    return [Plugin(point.name, point, *packages[point.dist]) for point in points]


def _reason(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"it called sys.exit({error.code!r}); fix what that says, or uninstall the plugin"
    if isinstance(error, ImportError) and (error.name or "").partition(".")[0] == "tabby_core":
        advice = f"upgrade {BUNDLED}, or install the plugin's version for this release"
        return f"it was written for another release than {BUNDLED} {metadata.version(BUNDLED)}; {advice} ({error})"
    return f"{type(error).__name__}: {error}"
