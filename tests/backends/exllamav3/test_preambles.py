"""Tests the default tiers: evicted pages stay in RAM, and only preambles reach the disk."""

import json
import shutil
import struct
import sys
import threading
import time
from array import array
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import httpx
import pytest

from tabby_core.stepping.runner import RunnerLostError
from tabby_core.testing import serve
from tests.backends.exllamav3.jobs import QUICK, generator, job, load, loaded_model, run
from tests.backends.exllamav3.weights.models import write_random_with_mtp
from tests.support.waiting import wait_until

PREAMBLE = [2 + index % 97 for index in range(530)]
STORED = [PREAMBLE[:256], PREAMBLE[256:512]], []
STORED_WITH_CHECKPOINT = STORED[0], [512]


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    return write_random_with_mtp(tmp_path_factory.mktemp("preambles") / "recurrent")


@pytest.fixture(params=["tiny", "recurrent"])
def model(request):
    """A model's folder, and what the disk is to hold of `PREAMBLE`."""
    stored = STORED if request.param == "tiny" else STORED_WITH_CHECKPOINT
    return SimpleNamespace(folder=request.getfixturevalue(request.param), stored=stored)


@pytest.fixture
def start(library, tiny, tmp_path):
    @contextmanager
    def start(folder=tiny, root=tmp_path, max_bytes=10**8, **settings):
        with load(folder, max_seq_len=1500, vision=False, **settings) as driver:
            driver.engine.keep_preambles(root, max_bytes)
            yield driver

    return start


def conversation(driver, token=100, max_tokens=3, length=300, preamble=PREAMBLE, **options):
    return job(driver, preamble + [token] * length, max_tokens, preamble_length=len(preamble), **options)


def ask(driver, *arguments, **options):
    """Return a conversation's reply, and the number of cached tokens."""
    outcome = driver.run(conversation(driver, *arguments, **options))
    return outcome.token_ids, outcome.done.cached_tokens


def on_disk(root):
    """Return the tokens of each page under `root`, and the position of each checkpoint."""

    def read(path):
        data = path.read_bytes()
        header, tokens = struct.unpack_from("<II", data, 8)
        return json.loads(data[16 : 16 + header]), array("q", data[16 + header :][:tokens]).tolist()

    pages = sorted(read(path)[1] for path in root.rglob("*.kv"))
    return pages, sorted(read(path)[0]["position"] for path in root.rglob("*.rs"))


def warnings(caplog):
    return [message for message in caplog.messages if "read again" in message]


def test_a_preamble_outlives_a_restart_for_its_scope_alone(start, model, tmp_path):
    with start(model.folder) as driver:
        expected, _ = ask(driver, 101, cache_scope="ann")
    with start(model.folder) as driver:
        assert ask(driver, 101, cache_scope="bob") == (expected, 0)
        assert ask(driver, 101, cache_scope="ann") == (expected, 512)
    assert sys.platform == "win32" or (tmp_path / "exllamav3").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("path", ["eviction", "write-behind", "idle", "close"])
def test_no_conversation_reaches_the_disk(library, start, model, tmp_path, path):
    """Each case turns the other paths off, and shows that its own has run by finding the preamble."""
    with start(model.folder) as driver:
        run(driver)
        tiers = generator(driver)
        tiers.disk_cache_flush_on_idle = path == "idle"
        tiers.disk_cache_write_interval = 1e-9 if path == "write-behind" else 0
        tiers._page_needs_flush = partial(library.Generator._page_needs_flush, tiers)  # It offers every page.
        ask(driver, length=800, max_tokens=6)
        if path == "eviction":
            run(driver, [101] * 1400, 1)
            run(driver, [102] * 1400, 1)
        wait_until(lambda: len(on_disk(tmp_path)[0]) >= 2 or path == "close")
        tiers.disk_cache_flush_on_idle = path == "close"
    assert on_disk(tmp_path) == model.stored


def test_a_busy_engine_stores_a_preamble_and_copies_nothing_else(start, model, tmp_path):
    with start(model.folder) as driver:
        run(driver)
        tiers = generator(driver)
        tiers.disk_cache_flush_on_idle, tiers.disk_cache_write_interval = False, 1e-9
        iterate = tiers.iterate
        tiers.iterate = lambda: tiers.disk_page_cache.flush() or iterate()  # The disk keeps up with the steps.
        ask(driver, length=800, max_tokens=30)
        assert on_disk(tmp_path) == model.stored
        assert len(tiers.cpu_page_cache) == 2


def test_a_request_does_not_wait_for_a_slow_disk(start, tmp_path):
    with start() as driver:
        run(driver)
        disk, can_write = generator(driver).disk_page_cache, threading.Event()
        write, disk.cpu_tier.max_slots = disk._do_write_page, 4
        disk._do_write_page = lambda *arguments: can_write.wait(10) and write(*arguments)
        ask(driver, length=5, preamble=(PREAMBLE * 3)[:1280])
        time.sleep(0.2)  # These idle steps could fill the RAM tier.
        run(driver)
        can_write.set()
    assert len(on_disk(tmp_path)[0]) == 5


@pytest.mark.parametrize("write", ["page", "state", "summary"])
def test_a_write_that_avoids_the_filter_ends_all_writing(start, recurrent, tmp_path, caplog, write):
    from exllamav3.generator.disk_cache import DiskPageCache

    with start(recurrent) as driver:
        run(driver, [100] * 300, 1)
        tiers = generator(driver)
        disk, ((page, checkpoint),) = tiers.disk_page_cache, tiers.recurrent_cache.items()
        if write == "page":
            DiskPageCache.write_page(disk, page, None, tiers.pagetable.get_live_page(page).sequence, 0, [])
        elif write == "state":
            DiskPageCache.write_state(disk, page, checkpoint)
        else:
            disk._enqueue((write, page))
        ask(driver)
    assert on_disk(tmp_path) == ([], [])
    assert f"tried to write an unknown '{write}'" in caplog.text


def test_a_checkpoint_that_another_job_took_is_not_stored(start, recurrent, tmp_path):
    with start(recurrent) as driver:
        run(driver, PREAMBLE, 1)
        assert ask(driver)[1] == 512
    assert on_disk(tmp_path) == STORED


def test_a_second_conversation_goes_on_from_a_checkpoint_at_the_preamble(library, recurrent):
    with load(recurrent, max_seq_len=2048, vision=False) as driver:
        expected = run(driver, PREAMBLE + [101] * 300, 3, cache_scope="apart")
        ask(driver, 100)
        assert ask(driver, 101) == (expected, 512)


@pytest.mark.parametrize("failure", ["step", "process"])
def test_preambles_are_kept_after_a_failure(start, tmp_path, monkeypatch, failure):
    def lose(*_):
        raise RunnerLostError("the process is gone")

    with start() as driver:
        expected, _ = ask(driver)
        wait_until(lambda: on_disk(tmp_path) == STORED)
        with monkeypatch.context() as broken:
            if failure == "step":
                broken.setattr(loaded_model(driver).model, "forward", lambda *_, **__: 1 / 0)
            else:
                broken.setattr(driver.engine, "_apply", lambda events: events and lose())
            assert driver.run(job(driver)).end.status >= 500
        assert ask(driver) == (expected, 512)


def test_the_folder_keeps_to_its_size(start, tmp_path):
    with start() as driver:
        ask(driver)
        size = int(1.5 * generator(driver).disk_page_cache.page_file_size)
    shutil.rmtree(tmp_path / "exllamav3")
    with start(max_bytes=size) as driver:
        ask(driver, preamble=PREAMBLE[::-1])
        wait_until(lambda: on_disk(tmp_path)[0])
        ask(driver)
    assert on_disk(tmp_path) == ([PREAMBLE[:256]], [])


def test_disk_cache_dir_still_stores_all(start, tmp_path):
    with start(root=tmp_path / "default", disk_cache_dir=str(tmp_path / "all"), sysmem_kv_cache=8) as driver:
        ask(driver)
    assert len(on_disk(tmp_path / "all")[0]) == 3
    assert not (tmp_path / "default").exists()


@pytest.mark.parametrize(("settings", "cached"), [({}, 768), ({"sysmem_kv_cache": 0}, 0)], ids=str)
def test_evicted_pages_stay_in_ram(library, tiny, settings, cached):
    with load(tiny, max_seq_len=1000, **settings) as driver:
        expected, _ = ask(driver)
        run(driver, [101] * 900, 1)
        assert ask(driver) == (expected, cached)


@pytest.mark.parametrize("cause", ["small machine", "no locked memory", "refused", "tensor parallel", "no folder"])
def test_a_model_serves_without_a_tier_that_cannot_be_set_up(start, driver, tmp_path, monkeypatch, caplog, cause):
    from exllamav3.generator.cpu_cache import CPUPageCache

    from tabby_backends.exllamav3 import tiers

    def refuse(*_):
        raise AssertionError("No paged cache layers")

    def unlocked(*arguments):
        tier = CPUPageCache(*arguments)
        tier.arena = SimpleNamespace(pinned=False, close=lambda: None)
        return tier

    def add_when_parallel(generator):
        with monkeypatch.context() as parallel:
            parallel.setattr(generator.model, "loaded_tp", True)
            add_ram_tier(generator)

    add_ram_tier, root = tiers.TieredGenerator.add_ram_tier, tmp_path / "preambles"
    if cause == "small machine":
        monkeypatch.setattr(tiers, "free_memory", lambda: 2**20)
    elif cause == "tensor parallel":
        monkeypatch.setattr(tiers.TieredGenerator, "add_ram_tier", add_when_parallel)
    elif cause == "no folder":
        root.touch()
    else:
        monkeypatch.setattr(tiers.cpu_cache, "CPUPageCache", refuse if cause == "refused" else unlocked)
    with start(root=root) as other:
        assert ask(other)[0] == ask(driver)[0]
    assert len(warnings(caplog)) == 1
    assert not root.is_dir()


def test_a_folder_that_is_deleted_fails_no_request_and_stays_away(start, tmp_path):
    with start() as driver:
        run(driver)
        generator(driver).disk_page_cache.flush()
        shutil.rmtree(tmp_path / "exllamav3")
        assert ask(driver)[1] == 0
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("keys", "cached"), [({}, 512), ({"preamble_cache_size": 0}, 0)], ids=str)
def test_a_server_keeps_instructions_and_explains_a_miss(library, tiny, tmp_path, caplog, keys, cached):
    def chat(instructions, question):
        messages = [{"role": "system", "content": instructions}, {"role": "user", "content": question}]
        reply = httpx.post(f"{server.url}/v1/chat/completions", json={"messages": messages, "max_tokens": 1})
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    model = {"model_dir": tiny.parent, "model_name": tiny.name, "backend": "exllamav3", "max_seq_len": 2048}
    config = {"data_dir": tmp_path, "model": model | QUICK | keys}
    with serve(config) as server:
        chat("#" * 600, "%" * 1100)
    with serve(config) as server, caplog.at_level("INFO"):
        assert chat("#" * 600, "%" * 1100) == cached
        chat("Today, " + "#" * 600, "%" * 1100)
        wait_until(lambda: "within the instructions or the tools" in caplog.text)
    assert (tmp_path / "preambles").exists() == bool(cached)
