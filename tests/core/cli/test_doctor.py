"""Tests `tabby-core doctor` with backends that pass, fail, raise and hang."""

import json
import subprocess
import sys
import threading
from functools import partial
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from tabby_core.api import Backend, Check, hookimpl
from tabby_core.cli import commands, doctor
from tabby_core.plugins.loading import Plugins


def backend(name, **methods):
    return type(name, (Backend,), {"name": name, "score": None, "load": None} | methods)()


GOOD = backend("good", checks=lambda _: [Check("driver", True, "1.0", "unseen"), Check("GPU", False, optional=True)])
LACKING = backend("lacking", checks=lambda _: [Check("ninja", False, "not found", "pip install ninja")])


@pytest.fixture
def run(monkeypatch):
    def run(backends, *arguments):
        plugin = SimpleNamespace(tabby_backends=hookimpl(lambda: backends))
        monkeypatch.setattr(doctor, "Plugins", lambda _only, **options: Plugins([], [plugin], **options))
        return CliRunner().invoke(commands, ["doctor", *arguments], catch_exceptions=False)

    return run


def test_the_report_has_a_fix_only_for_what_is_missing(run):
    assert run([GOOD, LACKING]).output.splitlines() == [
        "good: ready",
        "  ok       driver: 1.0",
        "  note     GPU",
        "",
        "lacking: not ready",
        "  missing  ninja: not found",
        "           fix: pip install ninja",
    ]


@pytest.mark.parametrize(("names", "status"), [([], 0), (["good"], 0), (["good", "lacking"], 1)])
def test_the_status_is_a_failure_if_a_named_backend_cannot_run(run, names, status):
    assert run([GOOD, LACKING], *names).exit_code == status


def test_a_backend_without_checks_reports_why_it_is_unavailable(run):
    rows = json.loads(run([backend("old", unavailable=lambda _: "pip install old"), backend("bare")], "--json").output)
    assert [(row["backend"], row["ready"]) for row in rows] == [("old", False), ("bare", True)]
    assert rows[0]["checks"][0]["detail"] == "pip install old"


@pytest.mark.parametrize(
    ("failure", "words"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (partial(sys.exit, 3), "SystemExit"), (str, "instances of Check")],
)
def test_a_check_that_raises_is_reported_with_the_others(run, failure, words):
    def checks(_):
        yield Check("first", True)
        yield failure()

    output = run([backend("broken", checks=checks), GOOD]).output
    assert all(part in output for part in ("broken: not ready", "ok       first", words, "good: ready"))


def test_a_check_that_hangs_is_given_up(run, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(doctor, "TIME_LIMIT_SECONDS", 1.0)
    output = run([backend("stuck", checks=lambda _: released.wait(120) and []), GOOD]).output
    released.set()
    assert all(part in output for part in ("stuck: not ready", "did not finish in 1 seconds", "good: ready"))


@pytest.mark.parametrize(
    ("program", "timeout", "passed", "detail"),
    [
        ("print('version 1'); print('more')", 60, True, "version 1"),
        ("raise OSError('no driver')", 60, False, "OSError: no driver"),
        ("import os; os._exit(9)", 60, False, "ended with status 9"),
        ("import time; time.sleep(120)", 0.1, False, "did not finish in 0.1 seconds"),
    ],
)
def test_a_programs_result_becomes_a_check(program, timeout, passed, detail):
    check = Check.run("tool", [sys.executable, "-c", program], timeout=timeout)
    assert (check.passed, check.detail.endswith(detail)) == (passed, True)


def test_an_absent_program_fails_its_check(tmp_path):
    check = Check.run("tool", [str(tmp_path / "absent")], "install it")
    assert (check.passed, "cannot be run" in check.detail, check.fix) == (False, True, "install it")


def test_the_command_checks_every_bundled_backend_and_imports_none_of_their_libraries(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "tabby_core", "doctor", "--json"]
    done = subprocess.run(command, cwd=tmp_path, timeout=120, capture_output=True, text=True, check=True)
    checks = {row["backend"]: row["checks"] for row in json.loads(done.stdout)}
    assert checks.keys() >= {"exllamav3", "llamacpp", "mlx", "remote", "transformers"}
    failed = {name: [check for check in checks[name] if not check["passed"]] for name in checks}
    assert all(check["fix"] for name in failed for check in failed[name])
    assert all(check["optional"] for check in failed["transformers"] + failed["mlx"])
    assert any("with mlx-lm" in check["detail"] for check in checks["mlx"])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "tabby_core.api" in imported
    assert not {"mlx.core", "numpy", "torch", "transformers"} & imported
