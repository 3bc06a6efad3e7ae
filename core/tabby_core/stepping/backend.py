"""A base class for the backends that put a runner on the step loop. It imports no numpy."""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import ClassVar, TypeVar

from tabby_core.api import Backend, BackendSettings, Check, ModelFacts
from tabby_core.stepping.machine import check_free_memory
from tabby_core.stepping.settings import Sizes, SteppingSettings

SettingsT = TypeVar("SettingsT", bound=SteppingSettings)


def load_keys_of(settings: type[BackendSettings]) -> frozenset[str]:
    """Return the keys that a load request may set. Only the operator decides which folders are read and filled."""
    operator_only = {"draft_model_dir", "ngram_corpus", "disk_cache_dir", "disk_cache_size"}
    return frozenset(settings.__struct_fields__) - operator_only


class SteppingBackend(Backend[SettingsT]):
    """Reports missing packages, has the usual checks for `doctor`, and knows the step loop's default context."""

    packages: ClassVar[tuple[str, ...]]  # the top-level modules that it needs
    install_command: ClassVar[str]  # the command that supplies them
    folder_keys = frozenset({"max_seq_len", "cache_size", "chunk_size", "max_batch_size"})

    def unavailable(self) -> str | None:
        missing = [package for package in self.packages if find_spec(package) is None]
        return f"{missing[0]} is not installed: {self.install_command}" if missing else None

    def checks(self) -> Iterable[Check]:
        installed = self.unavailable() is None
        yield Check("Python packages", installed, "installed" if installed else "not installed", self.install_command)
        yield from self.library_checks(installed)
        yield check_free_memory(least_gib=2, purpose="even a small model")

    def library_checks(self, installed: bool) -> Iterable[Check]:
        """Return the backend's own checks. `installed` says whether all of `packages` are there."""
        return ()

    def expected_context_length(self, facts: ModelFacts, settings: SettingsT) -> int:
        return Sizes.choose(settings, facts.context_length, on_cpu=True).context
