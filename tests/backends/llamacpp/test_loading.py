"""Tests how a load fits a model into memory. The GPU is simulated: llama.cpp itself runs on the CPU."""

import shutil
from contextlib import closing
from types import SimpleNamespace

import huggingface_hub
import pytest

from tabby_backends.llamacpp import LlamaCppBackend, LlamaCppSettings, load_runner
from tabby_backends.llamacpp.placement import Placement, smaller_placements
from tabby_core.api import ModelFacts, SetupError
from tabby_core.models.files import hub
from tabby_core.models.files.locate import Location
from tabby_core.models.plan import ModelPlan
from tabby_core.stepping.runner import Feed
from tabby_core.testing.engines import drive
from tests.backends.llamacpp.tiny import WIDTH, write_tiny

pytestmark = pytest.mark.llamacpp

GIB = 2**30
TOKEN_BYTES = 2 * 2 * WIDTH * 2  # The tiny Llama has 2 layers, each with a key and a value in 2-byte floats.
CUDA_ERROR = (
    b"ggml_backend_cuda_buffer_type_alloc_buffer: allocating 9 MiB on device 0: cudaMalloc failed: out of memory"
)


@pytest.fixture
def loading():
    from tabby_backends.llamacpp import loading

    return loading


@pytest.fixture
def file(tmp_path):
    return write_tiny("llama", tmp_path / "tiny.gguf")


@pytest.fixture
def gpu(loading, monkeypatch):
    """Simulate a GPU. Its functions say which weights and caches fit, and what is free while a cache exists."""
    from tabby_backends.llamacpp import library

    llama_cpp, open_model = loading.llama_cpp, loading.open_model
    make_context, free_context = llama_cpp.llama_init_from_model, llama_cpp.llama_free
    gpu = SimpleNamespace(tried=[], contexts=[], free=lambda: 8 * GIB)
    gpu.holds_weights = gpu.holds_cache = lambda *_: True

    def open_if_it_fits(file, *, gpu_layers=0, tensors_in_ram="", **options):
        if not options.get("vocab_only"):
            gpu.tried.append(gpu_layers)
            if not gpu.holds_weights(gpu_layers, tensors_in_ram):
                library._on_log(4, CUDA_ERROR, None)
                raise library.load_error(f"load {file}")
        return open_model(file, tensors_in_ram=tensors_in_ram, **options)

    def make_context_if_it_fits(model, parameters):
        if not gpu.holds_cache(gpu.tried[-1], parameters.n_ctx):
            return library._on_log(4, CUDA_ERROR, None)
        gpu.contexts.append(make_context(model, parameters))
        return gpu.contexts[-1]

    monkeypatch.setattr(llama_cpp, "llama_supports_gpu_offload", lambda: True)
    monkeypatch.setattr(llama_cpp, "llama_init_from_model", make_context_if_it_fits)
    monkeypatch.setattr(llama_cpp, "llama_free", lambda context: gpu.contexts.remove(context) or free_context(context))
    monkeypatch.setattr(loading, "open_model", open_if_it_fits)
    monkeypatch.setattr(loading, "free_gpu_memory", lambda: [gpu.free() if gpu.contexts else 8 * GIB])
    return gpu


def load(file, **settings):
    """Load a model that claims a long context, check that it computes, and return the closed runner."""
    arguments = (ModelFacts(context_length=131072), LlamaCppSettings(threads=1, **settings), lambda *_: None)
    with closing(load_runner(file, *arguments)) as runner:
        assert runner.forward([Feed(0, 0, [5, 6], True)])[0].any()
    return runner


@pytest.mark.parametrize(
    ("room", "settings", "context"),
    [(40_000, {}, 32768), (10_000, {}, 8192), (10, {}, 2048), (10, {"max_seq_len": 20_000}, 20_000)],
)
def test_the_default_context_shrinks_to_fit_in_ram(loading, file, monkeypatch, caplog, room, settings, context):
    caplog.set_level("INFO")
    monkeypatch.setattr(loading, "RAM_HEADROOM", 0)
    monkeypatch.setattr(loading, "free_memory", lambda: file.stat().st_size + room * TOKEN_BYTES)
    assert load(file, gpu_layers=0, **settings).sizes.context == context
    assert f"tiny.gguf has a context of {context} tokens" in caplog.text
    assert ("does not fit" in caplog.text) == (context < 20_000)


@pytest.mark.parametrize(("most", "tried", "device"), [(9, [-1], "gpu"), (1, [-1, 1], "gpu"), (0, [-1, 1, 0], "cpu")])
@pytest.mark.parametrize("shortage", ["weights", "cache", "headroom"])
def test_layers_move_to_ram_and_the_context_stays(gpu, file, shortage, most, tried, device):
    def fits(layers, *_):
        return (3 if layers < 0 else layers) <= most

    if shortage == "headroom":
        gpu.free = lambda: GIB if fits(gpu.tried[-1]) else GIB // 100
    else:
        setattr(gpu, f"holds_{shortage}", fits)
    runner = load(file)
    assert (gpu.tried, runner.device, runner.sizes.context, gpu.contexts) == (tried, device, 32768, [])


def test_experts_move_to_ram_before_layers_do(gpu, tmp_path, caplog):
    caplog.set_level("DEBUG")
    gpu.holds_weights = lambda _, tensors_in_ram: bool(tensors_in_ram)
    load(write_tiny("llama", tmp_path / "experts.gguf", experts=2))
    assert gpu.tried == [-1, -1]
    overridden = {message.split()[1] for message in caplog.messages if "overridden" in message}
    assert overridden == {f"blk.0.ffn_{part}_exps.weight" for part in ("up", "down", "gate")}
    assert "runs with all layers on the GPU, and the experts of 1 in RAM" in caplog.text


def test_configured_layers_stay_and_the_default_context_shrinks(gpu, file):
    gpu.holds_cache = lambda _, tokens: tokens <= 10_000
    assert (load(file, gpu_layers=3).sizes.context, gpu.tried) == (8192, [3])
    with pytest.raises(SetupError, match=r"out of memory\. Lower gpu_layers"):
        load(file, gpu_layers=3, max_seq_len=16384)


@pytest.mark.parametrize(("device", "layers"), [("CPU", 0), ("cuda", -1)])
def test_the_device_cpu_keeps_every_layer_off_the_gpu(gpu, file, device, layers):
    with drive(LlamaCppBackend(), file, {"device": device, "isolate": False, "max_seq_len": 256, "threads": 1}):
        assert gpu.tried == [layers]


def test_a_damaged_file_is_not_tried_again(gpu, file):
    file.write_bytes(file.read_bytes()[:-5000])
    with pytest.raises(SetupError, match="corrupted or incomplete"):
        load(file)
    assert gpu.tried == [-1]


def test_placements_end_without_a_gpu_and_move_an_eighth_at_a_time():
    assert [each.gpu_layers for each in smaller_placements(32, has_experts=False)] == [28, 24, 20, 16, 12, 8, 4, 0]
    with_experts = smaller_placements(32, has_experts=True)
    assert (with_experts[0], with_experts[7], with_experts[-1]) == (
        Placement(-1, 4),
        Placement(-1, 32),
        Placement(0, 32),
    )


def test_the_free_memory_of_a_device_is_read(monkeypatch):
    from tabby_backends.llamacpp import library

    monkeypatch.setattr(library, "_GPU_DEVICE_TYPES", (0,))  # This is the type of the CPU, which every build has.
    (free,) = library.free_gpu_memory()
    assert free > 2**20


def test_a_hub_repository_with_a_config_has_its_file_fetched_before_the_facts(file, tmp_path, monkeypatch):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    (snapshot / "config.json").write_text('{"model_type": "llama"}')

    def download(_repository, *, revision, allow_patterns):
        if file.name in allow_patterns:
            shutil.copy(file, snapshot)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(hub, "served_commit", lambda *_: snapshot.name)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: ["config.json", file.name])
    location = Location("owner/repository", tmp_path)
    plan = ModelPlan("m", location, location.source(), None, {}, LlamaCppBackend(), LlamaCppSettings())
    assert plan.facts().context_length == 256


def test_the_checks_pass_where_the_library_loads():
    checks = {check.name: check for check in LlamaCppBackend().checks()}
    assert all(check.passed or check.optional for check in checks.values())
    assert checks["llama.cpp"].detail.startswith("llama-cpp-python 0.")
