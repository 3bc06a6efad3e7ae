"""Loads the bundled formats through their entry points, without any third-party ones."""

from importlib import metadata

from tabby_core.plugins.loading import Plugins

_NAMES = [
    point.name for point in metadata.entry_points(group="tabby_core") if point.module.startswith("tabby_formats.")
]

FORMATS = dict(sorted(Plugins(_NAMES).formats.items()))
