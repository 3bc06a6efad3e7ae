"""Records in a wheel when, and from which commit, it was built. `GET /v1/health` reports that."""

import json
import runpy
import tempfile
import time
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = "tabby_plugins/code_completion"


class RecordBuild(BuildHookInterface):
    """The build hook, which hatchling makes and runs when it builds a wheel."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        if version != "editable":
            describe = runpy.run_path(f"{self.root}/plugins/{PACKAGE}/version.py")["describe"]
            record = Path(self._scratch.name, "build.json")
            record.write_text(json.dumps(describe(self.metadata.version, time.time())))
            build_data["force_include"][str(record)] = f"{PACKAGE}/build.json"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
