"""Runs the real exllamav3 package without a GPU, with test code in place of its compiled kernels.

With TABBY_TEST_GPU=1 nothing is replaced.
"""

import gc
import inspect
import sys
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock, Mock, patch

from tabby_backends.exllamav3 import load_batch
from tests.support.files import ROOT
from tests.support.gpu import ON_GPU

# This command runs `tabby-core` with the stand-in.
PROGRAM = [sys.executable, "-c", f"import sys; sys.path.append({str(ROOT)!r}); import {__name__} as m; m.tabby_core()"]
TRITON_MODULES = ("triton", "triton.language")

_for_good = ExitStack()


class Extension(ModuleType):
    """Looks like a prebuilt `exllamav3_ext`, so the library does not compile one."""

    def __init__(self):
        super().__init__("exllamav3_ext")
        self.__spec__ = ModuleSpec(self.__name__, loader=self, origin=self.__name__ + EXTENSION_SUFFIXES[0])

    def __getattr__(self, name):
        from tests.backends.exllamav3 import kernels

        if name.startswith("__"):
            raise AttributeError(name)
        missing = MagicMock(side_effect=NotImplementedError(f"exllamav3_ext.{name} has no stand-in"))
        setattr(self, name, getattr(kernels, name, missing))
        return getattr(self, name)


@contextmanager
def standing_in():
    """Replace the kernels for the length of the block. Afterwards torch is unchanged and the backend finds no GPU."""
    if ON_GPU:
        yield
        return
    import torch

    from tests.backends.exllamav3 import kernels

    with ExitStack() as stack:
        sys.modules["exllamav3_ext"] = Extension()
        stack.callback(sys.modules.pop, "exllamav3_ext")
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # A thread pool only slows tiny tensors down.
        for name in ("empty", "zeros", "empty_like"):
            stack.enter_context(patch.object(torch, name, _unpinned(getattr(torch, name))))
        with _no_triton():
            import exllamav3.architecture.architectures  # noqa: F401
            from exllamav3 import Model
            from exllamav3.generator import cpu_cache, generator
            from exllamav3.loader import SafetensorsCollection
            from exllamav3.modules.attention_fn import dispatch

        for replacement in (
            patch("tabby_backends.exllamav3.installation.has_gpu", lambda: True),
            patch("tabby_backends.exllamav3.installation.triton_tools", list),
            patch("tabby_backends.exllamav3.load_batch", load_standing_in),
            patch.object(torch, "matmul", _widening(torch.matmul)),
            patch.object(torch.cuda, "synchronize", lambda device=None: None),
            patch.object(torch.cuda, "current_stream", lambda device=None: SimpleNamespace(synchronize=lambda: None)),
            *(patch.object(module, "CPUPageCache", _ram_tier_on_cpu()) for module in (cpu_cache, generator)),
            patch("exllamav3.util.memory.gc", Mock(wraps=gc, collect=Mock())),  # A collection only frees GPU memory.
            patch.object(dispatch, "attn_fns", [kernels.paged_attention]),
            patch.object(Model, "_load_autosplit", _load_on_cpu),
            patch.object(
                SafetensorsCollection, "load_method", property(lambda _: "python", lambda *_: None), create=True
            ),
        ):
            stack.enter_context(replacement)
        yield


def load_standing_in(*arguments):
    """Load a model. A child process first has to replace its own kernels, which it does for good."""
    if "exllamav3_ext" not in sys.modules:
        _for_good.enter_context(standing_in())
    return load_batch(*arguments)


@cache
def _ram_tier_on_cpu():
    """Return the library's RAM tier, for a cache that is not on a GPU and with plain memory in place of locked."""
    import numpy as np
    import torch
    from exllamav3.generator import cpu_cache

    def arena(size, _purpose):
        memory = np.zeros(size, np.uint8)  # unlike torch's zeros, these take no time or room until they are used
        return SimpleNamespace(tensor=torch.from_numpy(memory), pinned=True, close=lambda: None)

    # The tier asserts that the cache is on a GPU, so it is compiled again without that assertion.
    source = inspect.getsource(cpu_cache).replace('t.device.type == "cuda"', "True")
    names = dict(vars(cpu_cache))
    exec(compile(source, cpu_cache.__file__, "exec"), names)
    names["PinnedArena"] = arena
    names["CPUPageCache"]._copy_events = lambda _: []
    return names["CPUPageCache"]


@contextmanager
def _no_triton():
    """Provide dummy Triton modules while the library is imported, and remove them so no other package sees them."""
    dummies = {} if "triton" in sys.modules else {name: MagicMock(__version__="3.6.0") for name in TRITON_MODULES}
    sys.modules.update(dummies)
    try:
        yield
    finally:
        for name in dummies:
            del sys.modules[name]


def _unpinned(make_tensor):
    @wraps(make_tensor)
    def make(*shape, pin_memory=False, **options):
        return make_tensor(*shape, **options)

    return make


def _widening(matmul):
    """A CPU multiplies float16 very slowly, and the library's linear layers do so into an `out` tensor."""

    def multiply(left, right, *, out=None):
        return matmul(left, right) if out is None else out.copy_(matmul(left.float(), right.float()))

    return multiply


def _load_on_cpu(model, _bar, _reserve, _use, _devices, chunk, _outputs, _factor, callback, _generator, config, *_):
    """Replace the library's split over GPUs, which measures their memory by passing one chunk through the cache."""
    caches = [reference() for reference in model.cache_weakrefs.values()]
    assert all(chunk <= cache.max_num_tokens for cache in caches if cache), "Cache too small for batch shape"
    for index, module in enumerate(model.modules):
        if callback:
            callback(index, len(model.modules))
        model._load_single(False, "cpu", config, [module], False)
    yield len(model.modules), len(model.modules)


def tabby_core():
    from tabby_core.cli import main

    with standing_in():
        main()
