"""Downloads the real models that the tests and the benchmarks run."""

from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download


def hub_model(repository, *patterns, ignore=None):
    """Return the folder of a model in the hub's cache, with the files that match these patterns."""
    commit = Path(hf_hub_download(repository, "config.json")).parent.name  # a mirror's API may name a newer one
    return Path(snapshot_download(repository, revision=commit, allow_patterns=list(patterns), ignore_patterns=ignore))
