"""The models that the config names, with their aliases."""

from tabby_core.api import SetupError
from tabby_core.config.layers import Configuration, ModelEntry
from tabby_core.models.names import aliases_of, is_glob, name_of
from tabby_core.models.plan import check_entry


class ModelCatalog:
    """The models of one reading of the config. Making it raises `SetupError` for a mistake in their entries."""

    def __init__(self, config: Configuration) -> None:
        self.entries: dict[str, ModelEntry] = {}  # by each model's own name, in the config's order
        self.aliases: dict[str, str] = {}  # each alias and glob, with its model's name
        for entry in config.models():
            check_entry(entry, config.plugins)
            name = name_of(entry)
            origin = entry.without_folder["model_name"].origin
            for alias in (name, *aliases_of(entry)):
                if alias in self.aliases and not is_glob(alias):
                    raise SetupError(f"{origin}: two models are named '{alias}'; give one of them an alias")
            self._add(name, entry)
        if wanted := config.embeddings.embedding_model_name:
            entry = config.embedding_model(wanted, "embeddings.embedding_model_name")
            self.entries.setdefault(name_of(entry), entry)

    def replace(self, entries: dict[str, ModelEntry]) -> None:
        """Take these entries in place of the config's. Of two that have the same alias, the first keeps it."""
        self.entries, self.aliases = {}, {}
        for name, entry in entries.items():
            self._add(name, entry)

    def _add(self, name: str, entry: ModelEntry) -> None:
        self.entries[name] = entry
        for alias in (name, *aliases_of(entry)):
            self.aliases.setdefault(alias, name)
