"""A pytest plugin that shares the test files out among xdist's workers, and the cores among the models."""

import os

from xdist.scheduler import LoadFileScheduling

from tests.support.files import granite_folder, smollm2_folder

# Each of these files needs about 2 GB or more for its models. One worker runs them all, so no two run at once.
LARGE = (
    "tests/accuracy/test_agent.py",  # This and the next three share one server, so they are neighbours.
    "tests/plugins/code_completion/test_typing.py",
    "tests/plugins/test_prefix_reuse.py",
    "tests/test_doc_examples.py",  # It holds two models at times, so it runs while the workers are still small.
    "tests/core/models/test_mixed_backends.py",
    "tests/core/generation/test_real_weights.py",
    "tests/backends/transformers/test_smolvlm.py",
)
# The other worker meanwhile has tests that need little memory. Long files come early, so that both end together.
FIRST = (*LARGE, "tests/formats/", "tests/core/", "tests/packaging/")


class _Scheduling(LoadFileScheduling):
    def _split_scope(self, nodeid):
        return "large" if nodeid.startswith(LARGE) else super()._split_scope(nodeid)


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        items.sort(key=lambda item: [*map(item.nodeid.startswith, FIRST), True].index(True))


def pytest_xdist_make_scheduler(config, log):
    return _Scheduling(config, log)


def pytest_xdist_setupnodes():
    # Each worker has one core. A model's second thread would spin on the other worker's, and slow both down.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # If the workers downloaded these, each would report a failure as a crash.
    smollm2_folder()
    granite_folder()
