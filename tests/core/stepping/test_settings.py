"""Tests the smaller sizes that a load falls back to, and the reading of a container's limits."""

from types import SimpleNamespace

import psutil
import pytest

from tabby_core.stepping import machine
from tabby_core.stepping.machine import check_free_memory, cpu_quota, free_memory
from tabby_core.stepping.settings import Sizes, SteppingSettings

GIB = 2**30


@pytest.mark.parametrize(
    ("keys", "trained", "expected"),
    [
        ({}, 10**6, [(32768, 32768), (16384, 16384), (8192, 8192), (4096, 4096), (2048, 2048)]),
        ({}, 5000, [(5000, 10000), (5000, 5000), (2500, 2500), (2048, 2048)]),
        ({}, 512, [(512, 1024), (512, 512)]),
        ({"max_seq_len": 8192}, 10**6, [(8192, 16384), (8192, 8192)]),
        ({"cache_size": 65536}, 10**6, [(65536, 65536)]),
    ],
)
def test_only_default_sizes_have_fallbacks(keys, trained, expected):
    given = SteppingSettings(**keys)
    fallbacks = Sizes.choose(given, trained, on_cpu=False).fallbacks(given)
    assert [(sizes.context, sizes.cache) for sizes in fallbacks] == expected
    assert all(sizes.chunk <= sizes.cache for sizes in fallbacks)


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Return a function that writes a cgroup tree, on a machine with 64 GiB of free RAM."""
    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB))

    def write(membership, files):
        paths = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in paths.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "800000 100000"}, 3),
        ("3:cpu,cpuacct:/docker/id", {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, None),
    ],
)
def test_the_cpu_quota_is_the_tightest_of_the_cgroups(cgroups, membership, files, quota):
    cgroups(membership, files)
    assert cpu_quota() == quota


@pytest.mark.parametrize(
    ("membership", "files", "gib"),
    [
        ("0::/", {"memory.max": 8 * GIB, "memory.current": 7 * GIB, "memory.stat": f"inactive_file {2 * GIB}"}, 3),
        ("0::/", {"memory.max": "max", "memory.current": GIB, "memory.stat": "anon 1"}, 64),
        (
            "4:memory:/a",
            {
                "memory/a/memory.limit_in_bytes": 8 * GIB,
                "memory/a/memory.usage_in_bytes": 4 * GIB,
                "memory/a/memory.stat": f"total_active_file {GIB}",
            },
            5,
        ),
    ],
)
def test_free_memory_respects_a_limit_and_counts_cached_files(cgroups, membership, files, gib):
    cgroups(membership, files)
    assert free_memory() == gib * GIB
    assert check_free_memory(4, "this test").passed == (gib >= 4)


@pytest.mark.usefixtures("cgroups")
def test_a_system_without_cgroups_has_no_limits():
    assert (cpu_quota(), free_memory()) == (None, 64 * GIB)
