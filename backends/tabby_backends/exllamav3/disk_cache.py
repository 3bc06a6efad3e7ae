"""Sets up the library's own disk tier, which keeps cache pages across eviction, an unload and a restart.

The library names each model's folder by a fingerprint of its config, samples of its weights, the cache mode and the
library's version. It writes pages through its RAM tier, checks each page that it reads, and keeps to the size.
"""

import logging
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from tabby_backends.exllamav3.settings import ExLlamaV3Settings, RopeAlpha
from tabby_core.api import Adapter, SetupError
from tabby_core.stepping.state_files import make_private_folder, weights_identity

logger = logging.getLogger(__name__)

RAM_TIER_MEGABYTES = 1024  # the most that the RAM tier takes unless `sysmem_kv_cache` gives its size


def extend_fingerprint(config: Any, length: int, scale: float, alpha: RopeAlpha, loras: Sequence[Adapter] = ()) -> None:
    """Make the fingerprint cover what the library leaves out: stretched RoPE, adapters, and weights between samples."""
    weights = weights_identity(Path(config.directory).glob("*.safetensors"))
    applied = [(weights_identity(adapter.path.glob("adapter_*")), adapter.scaling) for adapter in loras]
    config.config_dict["tabby_core"] = repr((weights, (length, scale, alpha), *applied))  # The library hashes it all.


def disk_tier_options(settings: ExLlamaV3Settings) -> dict[str, Any]:
    """Prepare the folder, and return the generator's arguments for the disk tier. Without one, there are none."""
    if not settings.disk_cache_dir:
        return {}
    root = Path(settings.disk_cache_dir).expanduser().absolute()
    try:
        folder = prepare_folder(root)
    except OSError as error:
        raise SetupError(f"cannot create the disk_cache_dir {root}: {error.strerror}") from None
    return {
        "disk_cache_dir": str(folder),
        "disk_cache_size": int(settings.disk_cache_size * 1e9),
        "cpu_cache_size": (settings.sysmem_kv_cache or RAM_TIER_MEGABYTES) * 1024**2,
    }


def prepare_folder(root: Path) -> Path:
    # The library deletes folders that look like its own, and makes files that anyone can read. So it gets a folder to
    # itself, which only the owner can enter.
    folder = root / "exllamav3"
    make_private_folder(folder)
    for index in folder.glob("*/index.sqlite"):
        if _is_damaged(index):  # The library would fail on it, but rebuilds a missing index from the pages.
            logger.warning("The disk cache's index %s is damaged, and will be built again", index)
            for file in index.parent.glob("index.sqlite*"):
                file.unlink(missing_ok=True)
    return folder


def _is_damaged(index: Path) -> bool:
    try:
        with closing(sqlite3.connect(index)) as connection:
            return bool(connection.execute("PRAGMA quick_check").fetchone() != ("ok",))
    except sqlite3.DatabaseError as error:
        return error.sqlite_errorcode in {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB}
