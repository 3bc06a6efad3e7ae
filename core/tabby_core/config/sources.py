"""Reads the places where keys are set: config.yml, the environment, and a model's folder."""

import logging
import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from ruamel.yaml.comments import CommentedSeq

from tabby_core.api import SetupError
from tabby_core.config import tabbyml
from tabby_core.config.entries import Entries, Entry, convert
from tabby_core.config.schema import ConfigSchema
from tabby_core.config.yaml_file import entries_of, nodes_of, plain, read_variable, read_yaml

logger = logging.getLogger(__name__)

FOLDER_FILE = "tabby_config.yml"


@dataclass
class Layer:
    """The keys from one source, which is config.yml or the environment."""

    sections: defaultdict[str, Entries] = field(default_factory=lambda: defaultdict(dict))
    models: list[Entries] = field(default_factory=list)
    data_dir: str | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.models or self.data_dir or any(self.sections.values()))

    def add(self, section: str, entries: Entries, schema: ConfigSchema) -> None:
        self.sections["model" if section in schema.model_sections else section] |= schema.known(section, entries)


def read_sections(file: Path) -> Entries:
    """Return the top level of a config file, with its values still as YAML nodes."""
    try:
        return nodes_of(read_yaml(file), file, str(file))
    except SetupError as error:
        raise SetupError(tabbyml.advice_on(file) or str(error)) from None


def read_config_file(file: Path, schema: ConfigSchema) -> Layer:
    layer = Layer()
    for name, node in read_sections(file).items():
        if name == "data_dir":
            layer.data_dir = convert(name, Entry(plain(node.value), node.origin), str | None)
        elif name == "models":
            layer.models = [schema.known("model", keys, of_one_model=True) for keys in _listed_models(node, file)]
        elif schema.has_section(name):
            layer.add(name, entries_of(node.value, file, node.origin), schema)
        else:
            schema.warn_of_section(name, node.origin)
    single = layer.sections["model"].get("model_name")
    if single and layer.models and all(entries["model_name"].value != single.value for entries in layer.models):
        logger.warning("%s: this model_name is ignored, as models lists the models", single.origin)
    return layer


def read_environment(schema: ConfigSchema) -> Layer:
    layer = Layer(data_dir=os.environ.get("TABBY_DATA_DIR"))
    for section in schema.by_section:
        layer.add(section, variables_of(section), schema)
    return layer


def variables_of(section: str) -> Entries:
    """Return the keys that the variables TABBY_<SECTION>_<KEY> set. A blank variable sets nothing."""
    prefix = f"TABBY_{section.upper()}_"
    names = [name for name in os.environ if name.startswith(prefix) and os.environ[name].strip()]
    return {name.removeprefix(prefix).lower(): Entry(read_variable(os.environ[name]), name) for name in names}


def read_model_folder(folder: Path, schema: ConfigSchema) -> Entries:
    """Return the keys in a folder's tabby_config.yml. They may stand at the top, or in config.yml's sections."""
    file = folder / FOLDER_FILE
    if not file.is_file():
        return {}
    document = read_yaml(file)
    at_top = entries_of(document, file, str(file))
    loose = {key: entry for key, entry in at_top.items() if key not in schema.model_sections}
    entries = schema.known("model", loose, of_one_model=True)
    for name, node in nodes_of(document, file, str(file)).items():
        if name in schema.model_sections:
            entries |= schema.known("model", entries_of(node.value, file, node.origin), of_one_model=True)
    for key, entry in entries.items():
        if key not in schema.of_folder:
            logger.warning("%s: %s is ignored, since only config.yml may set it", entry.origin, key)
    return {key: entry for key, entry in entries.items() if key in schema.of_folder}


def _listed_models(node: Entry, file: Path) -> list[Entries]:
    """Return the keys of each item of `models:`. An item that is only a text is its `model_name`."""
    if node.value is None:
        return []
    if not isinstance(node.value, CommentedSeq):
        raise SetupError(f"{node.origin}: models takes a list, in which each item begins with '- model_name:'")
    listed = []
    for index, item in enumerate(node.value):
        line, _column = node.value.lc.item(index)
        origin = f"{file}, line {line + 1}"  # ruamel counts lines from 0
        entries = {"model_name": Entry(str(item), origin)} if isinstance(item, str) else entries_of(item, file, origin)
        if "model_name" not in entries:
            raise SetupError(f"{origin}: this entry of models has no model_name")
        listed.append(entries)
    return listed
