"""Tests how a load fits a model into memory. The GPU is simulated: llama.cpp itself runs on the CPU."""

import re
import shutil
from contextlib import closing
from types import SimpleNamespace

import huggingface_hub
import pytest

from tabby_backends.llamacpp import LlamaCppBackend, LlamaCppSettings
from tabby_backends.llamacpp.companions import Companions
from tabby_backends.llamacpp.placement import ON_CPU, Gpu, Placement
from tabby_core.api import ModelFacts, SetupError
from tabby_core.models.files import hub
from tabby_core.models.files.locate import Location
from tabby_core.models.plan import ModelPlan
from tabby_core.stepping.runner import Feed
from tabby_core.testing.engines import drive
from tests.backends.llamacpp.tiny import LAYERS, WIDTH, write_tiny

pytestmark = pytest.mark.llamacpp

GIB = 2**30
TOKEN_BYTES = 2 * 2 * WIDTH * 2  # The tiny Llama has 2 layers, each with a key and a value in 2-byte floats.
CUDA_ERROR = "allocating 9 MiB on device 0: cudaMalloc failed: out of memory"


@pytest.fixture
def fitting(monkeypatch):
    from tabby_backends.llamacpp import fitting

    monkeypatch.setattr(fitting, "GPU_HEADROOM", 1000)
    monkeypatch.setattr(fitting, "RAM_HEADROOM", 0)
    return fitting


@pytest.fixture
def file(tmp_path):
    return write_tiny("llama", tmp_path / "tiny.gguf")


@pytest.fixture
def gpu(fitting, monkeypatch):
    """Simulate GPUs that report `free`. The functions say what can really be allocated, and what is then left."""
    from tabby_backends.llamacpp import context, dry_run, library, loading

    gpu = SimpleNamespace(free=[8 * GIB], uses_ram=False, reads=[], left=lambda: GIB)
    gpu.holds_weights = gpu.holds_cache = lambda *_: True
    open_context = context.open_context

    def open_if_it_fits(file, placement, **options):
        if options.get("dry"):
            for number in range(len(gpu.free) if placement.gpu_layers else 0):
                library._on_log(2, b"llama_prepare_model_devices: using device CUDA%d (A card)" % number, None)
        else:
            gpu.reads.append(placement)
            if not gpu.holds_weights(placement):
                raise library.load_error(f"load {file}", CUDA_ERROR)
        return library.open_model(file, placement, **options)

    def open_context_if_it_fits(model, parameters):
        if not gpu.holds_cache(gpu.reads[-1], parameters.n_ctx):
            raise library.load_error("make a cache", CUDA_ERROR)
        return open_context(model, parameters)

    monkeypatch.setattr(library.llama_cpp, "llama_supports_gpu_offload", lambda: True)
    monkeypatch.setattr(context, "open_context", open_context_if_it_fits)
    monkeypatch.setattr(dry_run, "open_model", open_if_it_fits)
    monkeypatch.setattr(loading, "open_model", open_if_it_fits)
    monkeypatch.setattr(fitting, "read_gpu", lambda name: Gpu(name, gpu.free[int(name[-1])], gpu.uses_ram))
    monkeypatch.setattr(loading, "read_gpu", lambda name: Gpu(name, gpu.left()))
    return gpu


def needs_of(file, layout):
    from tabby_backends.llamacpp.dry_run import DryRun

    with closing(DryRun(file, ON_CPU, "f16")) as dry:
        return dry.needs(layout)


def gpu_bytes(file, layout):
    return sum(Placement(-1).bytes_on_gpu(needs_of(file, layout)))


def load(file, **settings):
    """Load a model that claims a long context, check that it computes, and return the closed runner."""
    from tabby_backends.llamacpp.loading import load_runner

    arguments = (ModelFacts(context_length=131072), LlamaCppSettings(threads=1, **settings), Companions())
    with closing(load_runner(file, *arguments, lambda *_: None)) as runner:
        assert runner.forward([Feed(0, 0, [5, 6], True)])[0].any()
    return runner


@pytest.mark.parametrize("architecture", LAYERS)
def test_a_dry_run_gives_the_sizes_that_a_load_allocates(tmp_path, caplog, architecture):
    caplog.set_level("DEBUG")
    write_tiny(architecture, tmp_path / "tiny.gguf", width=128, split_max_tensors=20)
    file = min(tmp_path.iterdir())
    runner = load(file, max_seq_len=4096)
    log = caplog.text.rpartition("loading model tensors")[2]
    needs = needs_of(file, runner.layout)

    def logged(kinds):
        return pytest.approx(
            sum(map(float, re.findall(rf"(?:{kinds}) buffer size = +([\d.]+)", log))) * 2**20, rel=0.03
        )

    assert sum(needs.cache) == logged("KV|RS")
    assert sum(needs.weights) + needs.input_weights == logged("model")
    assert needs.ram_work > 2**20


@pytest.mark.parametrize("is_a_mac", [False, True])
@pytest.mark.parametrize(
    ("room", "settings", "context"),
    [(32768, {}, 32768), (8192, {}, 8192), (0, {}, 2048), (0, {"max_seq_len": 20_000}, 20_000)],
)
def test_the_default_context_shrinks_to_fit_in_ram(
    fitting, gpu, file, monkeypatch, caplog, is_a_mac, room, settings, context
):
    caplog.set_level("INFO")
    gpu.uses_ram, settings = True, settings | {"gpu_layers": -1 if is_a_mac else 0}
    needs = needs_of(file, load(file, **settings | {"max_seq_len": room or 256, "cache_size": room or 256}).layout)
    caplog.clear()
    monkeypatch.setattr(fitting, "free_memory", lambda: file.stat().st_size + room * TOKEN_BYTES + needs.ram_work)
    runner = load(file, **settings)
    assert (runner.sizes.context, runner.placement.is_whole) == (context, is_a_mac)
    assert f"tiny.gguf has a context of {context} tokens" in caplog.text
    assert ("does not fit" in caplog.text) == (context < 20_000)


def test_a_card_with_its_own_memory_needs_no_ram_for_the_cache(fitting, gpu, file, monkeypatch):
    monkeypatch.setattr(fitting, "free_memory", lambda: 1000)
    assert load(file).sizes.context == 32768


# Each row is what is left when the GPU is just too small for the row before: the context, the requests at once, the
# slots, the snapshots, and whether there are the full cache for the window and the head.
WITH_EVER_LESS_MEMORY = {
    "llama": [(context, 8, 18, 3, True, False) for context in (32768, 16384, 8192, 4096)],
    "gemma3": [
        (32768, 8, 18, 3, True, False),
        (32768, 8, 18, 3, False, False),
        (32768, 8, 10, 3, False, False),
        (32768, 4, 6, 3, False, False),
        (32768, 2, 4, 3, False, False),
    ],
    "qwen35": [
        (32768, 8, 10, 3, True, True),
        (32768, 4, 6, 3, True, True),
        (32768, 4, 6, 0, True, True),
        (32768, 2, 4, 0, True, True),
        (32768, 2, 4, 0, True, False),
        (16384, 2, 4, 0, True, False),
    ],
}


@pytest.mark.parametrize("architecture", WITH_EVER_LESS_MEMORY)
def test_extras_and_then_context_go_before_any_layer_and_the_weights_are_read_once(gpu, tmp_path, architecture):
    file = write_tiny(architecture, tmp_path / "tiny.gguf", window=256)
    for expected in WITH_EVER_LESS_MEMORY[architecture]:
        gpu.reads.clear()
        layout = load(file).layout
        sizes, extras = layout.sizes, (layout.snapshots, layout.full_window_cache, layout.with_head)
        assert (sizes.context, sizes.batch, sizes.slots, *extras) == expected
        assert gpu.reads == [Placement(-1)]
        gpu.free = [gpu_bytes(file, layout)]


@pytest.mark.parametrize(
    ("settings", "kept"),
    [({"max_seq_len": 32768}, "context"), ({"max_batch_size": 6}, "batch"), ({"draft_mode": "mtp"}, "head")],
)
def test_what_a_key_asks_for_is_not_given_up(gpu, tmp_path, settings, kept):
    file = write_tiny("qwen35", tmp_path / "tiny.gguf")
    gpu.free = [2**20]
    runner = load(file, **settings)
    has = {"context": runner.sizes.context == 32768, "batch": runner.sizes.batch == 6, "head": runner.max_predicted}
    assert has[kept]
    assert not runner.placement.is_whole


@pytest.mark.parametrize(("free", "layers", "device"), [(2**21, 2, "gpu"), (2**19, 1, "gpu"), (2**15, 0, "cpu")])
def test_layers_leave_a_gpu_that_is_too_small_for_the_shortest_context(gpu, file, caplog, free, layers, device):
    gpu.free = [free]
    runner = load(file)
    assert ([each.gpu_layers for each in gpu.reads], runner.device) == ([layers], device)
    assert runner.sizes.context == (4096 if layers else 32768)
    assert f"runs with {layers or 'no'} layers on the GPU" in caplog.text


def test_experts_move_to_ram_before_layers_do_and_a_small_cache_stays(gpu, tmp_path, caplog):
    caplog.set_level("DEBUG")
    gpu.free = [17 * 2**20]
    runner = load(write_tiny("llama", tmp_path / "experts.gguf", experts=128))
    assert (gpu.reads, runner.sizes.context) == ([Placement(-1, experts_in_ram=(0,))], 8192)
    overridden = {message.split()[1] for message in caplog.messages if "overridden" in message}
    assert overridden == {f"blk.0.ffn_{part}_exps.weight" for part in ("up", "down", "gate")}
    assert "runs with all layers on the GPU, and the experts of 1 in RAM" in caplog.text


@pytest.mark.parametrize("shortage", ["cache", "headroom"])
def test_if_the_estimate_was_too_low_smaller_sizes_are_tried_on_the_same_weights(gpu, file, shortage):
    asked = []
    gpu.holds_cache = lambda _, tokens: asked.append(tokens) or shortage != "cache" or tokens <= 10_000
    gpu.left = lambda: GIB if asked[-1] <= 10_000 else 10
    assert (load(file).sizes.context, gpu.reads) == (8192, [Placement(-1)])


def test_if_the_weights_do_not_fit_after_all_the_load_ends_on_the_cpu(gpu, file):
    gpu.holds_weights = lambda placement: placement.gpu_layers == 0
    assert (load(file).device, gpu.reads) == ("cpu", [Placement(-1), ON_CPU])


def test_configured_layers_stay_and_the_default_context_shrinks(gpu, file):
    gpu.free = [file.stat().st_size + 10_000 * TOKEN_BYTES]
    assert (load(file, gpu_layers=3).sizes.context, gpu.reads) == (8192, [Placement(3)])
    gpu.holds_cache = lambda _, tokens: tokens <= 10_000
    with pytest.raises(SetupError, match=r"out of memory\. Lower gpu_layers"):
        load(file, gpu_layers=3, max_seq_len=16384)


def test_the_keys_for_several_gpus_reach_the_library(gpu, file, monkeypatch):
    from llama_cpp import LLAMA_SPLIT_MODE_ROW, llama_cpp

    seen, load_file = [], llama_cpp.llama_model_load_from_file

    def record(path, given):
        seen.append((given.split_mode, given.main_gpu, given.tensor_split[:3] if given.tensor_split else None))
        return load_file(path, given)

    monkeypatch.setattr("llama_cpp.llama_model_load_from_file", record)
    gpu.free = [GIB, GIB]
    load(file, split_mode="row", tensor_split=(3, 1), main_gpu=1)
    assert seen[-1] == (LLAMA_SPLIT_MODE_ROW, 1, [3, 1, 0])
    with pytest.raises(SetupError, match=r"3 shares, but the GPUs are CUDA0, CUDA1"):
        load(file, tensor_split=(1, 1, 1))


@pytest.mark.parametrize("settings", [{"tensor_split": (0, 0)}, {"tensor_split": (1, 1), "split_mode": "none"}])
def test_a_split_that_cannot_be_meant_is_refused(settings):
    with pytest.raises(ValueError, match="tensor_split"):
        LlamaCppSettings(**settings)


@pytest.mark.parametrize(("device", "placement"), [("CPU", ON_CPU), ("cuda", Placement(-1))])
def test_the_device_cpu_keeps_every_layer_off_the_gpu(gpu, file, device, placement):
    with drive(LlamaCppBackend(), file, {"device": device, "isolate": False, "max_seq_len": 256, "threads": 1}):
        assert gpu.reads == [placement]


def test_a_damaged_file_is_not_tried_again(gpu, file):
    file.write_bytes(file.read_bytes()[:-5000])
    with pytest.raises(SetupError, match="corrupted or incomplete"):
        load(file)
    assert gpu.reads == []


@pytest.mark.parametrize(("metal", "integrated", "uses_ram"), [("MTL", 2, False), ("CP", 2, True), ("MTL", 0, True)])
def test_a_devices_memory_is_read(monkeypatch, metal, integrated, uses_ram):
    """The CPU is the only device that every build has, so its name and its type stand in for those of a GPU."""
    from tabby_backends.llamacpp import library

    monkeypatch.setattr(library, "_METAL", metal)
    monkeypatch.setattr(library, "_INTEGRATED_GPU", integrated)
    device = library.read_gpu("CPU")
    assert (device.free > 2**20, device.uses_ram) == (True, uses_ram)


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
