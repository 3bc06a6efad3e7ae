"""Reports the release, commit and build date of the running code, for `/v1/health`.

The package's build also runs this file, to write build.json, so it must import only the standard library.
"""

import json
import subprocess
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

_HERE = Path(__file__).parent


def installed_version() -> dict[str, str]:
    built = _HERE / "build.json"
    if built.exists():
        return dict(json.loads(built.read_bytes()))
    # A checkout that runs in place was never built, so the time of its latest commit stands for the build time.
    seconds = _git("log", "-1", "--format=%ct") or Path(__file__).stat().st_mtime
    return describe(version("tabby-core"), float(seconds))


def describe(release: str, built_at: float) -> dict[str, str]:
    """Return the version fields. Outside git, `git_sha` is empty and `git_describe` is made from the release."""
    moment = datetime.fromtimestamp(built_at, UTC)
    description = _git("describe", "--tags", "--always") or f"v{release}"
    return {
        "build_date": moment.date().isoformat(),
        "build_timestamp": moment.isoformat(timespec="seconds"),
        "git_sha": _git("rev-parse", "HEAD"),
        "git_describe": description + ("-dirty" if _git("status", "--porcelain", "--untracked-files=no") else ""),
        "release": release,
    }


def output_of(*command: str) -> str:
    """Return what a program prints, or "" if it is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""


def _git(*arguments: str) -> str:
    git = ("git", "--no-optional-locks", "-C", str(_HERE))
    # Git is asked only if it tracks this file, because a virtual environment may lie in another project's repository.
    return output_of(*git, *arguments) if output_of(*git, "ls-files", Path(__file__).name) else ""
