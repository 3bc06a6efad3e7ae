"""Tests which models the backend is chosen for, which it refuses, and how it fits them into memory."""

import ast
import json
import resource
from pathlib import Path

import pytest

import tabby_backends.mlx
from tabby_backends.mlx import MlxBackend, installation
from tabby_backends.transformers import TransformersBackend
from tabby_core.api import SetupError
from tabby_core.config.entries import Entry
from tabby_core.config.layers import Configuration
from tabby_core.models.plan import plan_model
from tabby_core.stepping.runner import Feed
from tabby_core.testing.engines import drive
from tests.backends.mlx.tiny import mx, runner_for, tiny_folder
from tests.support.api_surface import documented_names
from tests.support.inspection import installed_plugins

MEMORY = "tabby_backends.mlx.memory"


def reconfigure(folder, **entries):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | entries))
    return folder


def chosen_for(folder, **settings):
    config = Configuration(installed_plugins(), read_files=False)
    entries = {key: Entry(value, "the test") for key, value in (settings | {"model_name": str(folder)}).items()}
    return plan_model(config.model(entries), config).backend.name


@pytest.mark.parametrize(
    ("kind", "entries", "settings", "on_a_mac", "elsewhere"),
    [
        ("4-bit", {}, {}, "mlx", "mlx"),
        ("4-bit", {"vision_config": {"depth": 1}}, {}, "mlx", "mlx"),
        ("plain", {}, {}, "mlx", "transformers"),
        ("plain", {"model_type": "mistral"}, {}, "mlx", "transformers"),  # mlx-lm maps this name to another
        ("plain", {"model_type": "bloom"}, {}, "transformers", "transformers"),
        ("plain", {"architectures": ["LlamaModel"]}, {}, "transformers", "transformers"),
        ("plain", {}, {"task": "embed"}, "transformers", "transformers"),
        ("plain", {"vision_config": {"depth": 1}}, {}, "transformers", "transformers"),
        ("plain", {"vision_config": {"depth": 1}}, {"vision": False}, "mlx", "transformers"),
    ],
    ids=str,
)
def test_the_default_backend(kind, entries, settings, on_a_mac, elsewhere, tmp_path, monkeypatch):
    folder = reconfigure(tiny_folder(tmp_path, kind), **entries)
    for is_mac, expected in ((True, on_a_mac), (False, elsewhere)):
        monkeypatch.setattr(installation, "is_apple_silicon", lambda is_mac=is_mac: is_mac)
        assert chosen_for(folder, **settings) == expected


def test_it_takes_what_it_can_run_if_torch_is_not_installed(tmp_path, monkeypatch):
    monkeypatch.setattr(TransformersBackend, "packages", ("absent",))
    assert chosen_for(reconfigure(tiny_folder(tmp_path), vision_config={"depth": 1})) == "mlx"


def test_without_mlx_its_quantised_models_ask_for_it(tmp_path, monkeypatch):
    monkeypatch.setattr(MlxBackend, "packages", ("absent",))
    assert chosen_for(tiny_folder(tmp_path, "4-bit")) == "mlx"
    assert MlxBackend().unavailable() == "absent is not installed: pip install 'tabby-core[mlx]'"


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ({"model_type": "acme"}, "mlx-lm has no architecture 'acme'"),
        ({"model_file": "own.py"}, "own file 'own.py', and a model's own code is never run"),
        ({"architectures": ["LlamaModel"]}, "a model for embeddings or ranking"),
        ({"quantization_config": {"quant_method": "exl3"}}, "its weights are EXL3"),
        ({"num_hidden_layers": 3}, r"Missing 9 parameters: model\.layers\.2"),
        ({"hidden_size": 64}, "Expected shape"),
        ({"num_attention_heads": None}, "TypeError"),
        ({"num_hidden_layers": 1, "quantization_config": {"quant_method": "hqq"}}, "quantised with hqq"),
    ],
    ids=str,
)
def test_a_model_that_it_cannot_run_gets_the_reason(entries, words, tmp_path):
    folder = reconfigure(tiny_folder(tmp_path), **entries)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with (
        pytest.raises(SetupError, match=f"the mlx backend cannot load .*: .*{words}"),
        drive(MlxBackend(), folder, {"isolate": False}),
    ):
        pass
    assert not (tmp_path / "ran").exists()


def test_weights_that_are_cut_short_are_refused(tmp_path):
    file = tiny_folder(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1000])
    with pytest.raises(SetupError, match=r"the mlx backend cannot load .*incomplete download"):
        runner_for(file.parent)


def test_weights_that_are_too_large_for_the_gpu_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(f"{MEMORY}.device_limit", lambda: 1000)
    with pytest.raises(SetupError, match="choose a smaller quantisation"):
        runner_for(tiny_folder(tmp_path))


# A token takes 128 bytes in each layer of full attention, and the cache may take 60% of the free memory.
@pytest.mark.parametrize(("kind", "context"), [("plain", 4096), ("sliding", 8192), ("hybrid", 8192)])
@pytest.mark.parametrize("short", ["RAM", "the GPU's share"])
def test_the_default_context_fits_the_free_memory(kind, context, short, tmp_path, monkeypatch, caplog):
    folder, free = tiny_folder(tmp_path, kind), 2_500_000
    assert runner_for(folder).sizes.context == 32768
    if short == "RAM":
        monkeypatch.setattr(f"{MEMORY}.free_memory", lambda: free)
    else:
        monkeypatch.setattr(f"{MEMORY}.device_limit", lambda: 10**9 + free)
        monkeypatch.setattr(mx, "get_active_memory", lambda: 10**9)
    assert runner_for(folder).sizes.context == context
    assert "does not fit in the free memory" in caplog.text
    assert runner_for(folder, max_seq_len=20000).sizes.context == 20000


def test_closing_frees_the_model(tmp_path):
    folder = tiny_folder(tmp_path)
    before = mx.get_active_memory()
    runner = runner_for(folder)
    runner.forward([Feed(0, 0, [5] * 100, False)])
    runner.close()
    assert mx.get_active_memory() - before < 10_000


def test_the_library_has_left_the_limit_of_open_files_alone():
    assert resource.getrlimit(resource.RLIMIT_NOFILE) != (2048, 4096)


@pytest.mark.parametrize(
    ("system", "machine", "verdict"),
    [("darwin", "arm64", (True, False)), ("darwin", "x86_64", (False, False)), ("linux", "aarch64", (False, True))],
)
def test_doctor_says_whether_the_machine_suits(system, machine, verdict, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sys.platform", system)
        patch.setattr("platform.machine", lambda: machine)
        (check,) = MlxBackend().library_checks(installed=False)
    assert (check.passed, check.optional) == verdict


def test_it_imports_only_documented_names():
    files = Path(tabby_backends.mlx.__file__).parent.glob("*.py")
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("tabby_")]
    names = {f"{node.module}.{alias.name}" for node in imports for alias in node.names}
    others = {name for name in names if not name.startswith(("tabby_core.api.", "tabby_backends.mlx."))}
    assert others
    assert others <= set(documented_names())
