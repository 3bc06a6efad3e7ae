import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.process import serve_process


def send(editor, kind, completion_id="cmpl-1", **more):
    body = {"type": kind, "completion_id": completion_id, "choice_index": 0}
    return editor.http.post("/v1/events", params=more.pop("params", None), json=body | more)


def log_file(editor):
    return max((editor.folder / "data" / "events").iterdir())


def records(editor):
    return [json.loads(line) for line in log_file(editor).read_text().splitlines()]


@pytest.mark.parametrize("log_code", [False, True])
def test_version_1_of_the_log(start, log_code):
    editor = start((), log_code=log_code)
    completion_id = editor.post("secret = ", filepath="secret.py").json()["id"]
    reply = send(editor, "select", completion_id, view_id="v", elapsed=12, params={"select_kind": "line"})
    assert (reply.status_code, reply.content) == (200, b"")
    completion, select = records(editor)
    assert 1e12 < completion.pop("time_ms") <= select.pop("time_ms")
    assert completion.pop("elapsed_ms") >= 0
    common = {"version": 1, "completion_id": completion_id}
    assert completion == common | {
        "type": "completion",
        "language": "python",
        "model": "coder",
        "user": None,
        "prompt_tokens": 9,
        "cached_tokens": 0,
        "completion_tokens": 1,
        "snippets": 0,
        "code": {"prompt": "secret = ", "completion": "pass"} if log_code else None,
    }
    assert select == common | {
        "type": "select",
        "choice_index": 0,
        "view_id": "v",
        "elapsed_ms": 12,
        "select_kind": "line",
    }


def test_bad_events_get_the_reason(editor):
    for reply, cause in [(send(editor, "hover"), "type"), (send(editor, "view", choice_index=-1), "choice_index")]:
        assert reply.status_code == 400
        assert cause in reply.json()["error"]["message"]


def test_every_event_that_got_a_200_survives_a_kill(start):
    editor = start(server=serve_process)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda number: send(editor, "view", str(number)).raise_for_status(), range(50)))
    editor.server.process.kill()
    editor.server.process.wait()
    assert sorted(int(record["completion_id"]) for record in records(editor)) == list(range(50))


def test_a_full_disk_fails_only_the_events(start):
    resource = pytest.importorskip("resource")
    editor = start(server=serve_process)
    send(editor, "view", "before")
    # With a limit on file size, the kernel acts as on a full disk: one write is cut short, and later ones fail.
    size = len(editor.server.log()) + 10_000
    with log_file(editor).open("a") as log:
        log.write("\n" * (size - log.tell() - 20))
    resource.prlimit(editor.server.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    reply = send(editor, "view", "cut short")
    assert reply.status_code == 507
    assert "not stored" in reply.json()["error"]["message"]
    assert editor.complete("a") == "pass"
    assert send(editor, "view", "refused").status_code == 507
    assert editor.http.get("/health").status_code == 200
    assert editor.server.log().count("Cannot write the event log") == 1

    resource.prlimit(editor.server.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert send(editor, "select", "after").status_code == 200
    report = editor.command("events", "--json")
    assert [(row["shown"], row["accepted"]) for row in json.loads(report.stdout)] == [(2, 1)]
    assert "skipped 1 lines" in report.stderr


def test_acceptance_rates(editor):
    assert "no events" in editor.command("events").stdout
    for language, kinds in [
        ("python", ["view", "view", "select", "select", "dismiss"]),
        ("python", ["view", "dismiss"]),
        ("python", []),
        ("\x1b[2J", []),
        ("rust", ["select"]),
    ]:
        completion_id = editor.post("a", language=language).json()["id"]
        for kind in kinds:
            send(editor, kind, completion_id)
    with log_file(editor).open("a") as log:
        log.write('{"version": 2, "type": "select", "completion_id": "of a later release"}\n')
    assert [line.split() for line in editor.command("events").stdout.splitlines()] == [
        ["language", "completions", "shown", "accepted", "dismissed", "rate"],
        ["\\x1b[2j", "1", "0", "0", "0", "-"],
        ["python", "3", "2", "1", "1", "50.0%"],
        ["rust", "1", "1", "1", "0", "100.0%"],
        ["all", "5", "3", "2", "1", "66.7%"],
    ]


def test_other_users_cannot_read_the_log(start):
    editor = start(())
    send(editor, "view").raise_for_status()
    assert [path.stat().st_mode & 0o777 for path in (log_file(editor), log_file(editor).parent)] == [0o600, 0o700]
