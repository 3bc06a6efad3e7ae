"""`tabby-core chat`, with piped input and in a real pseudo-terminal."""

import os
import pty
import select
import subprocess
import sys
import time
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from tabby_core.testing import serve
from tests.support.models import PLAIN, model_folder
from tests.support.process import TABBY_CORE
from tests.support.replay_engine import Script
from tests.support.waiting import wait_until

CTRL_A, CTRL_C, CTRL_D, UP = "\x01", "\x03", "\x04", "\x1b[A"
PROMPT = ">>> "
# It makes its standard input its controlling terminal, so that Ctrl-C becomes a signal, and then runs the command.
IN_TERMINAL = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"


class Terminal:
    def __init__(self, arguments, folder):
        self._end, other_end = pty.openpty()
        command = [sys.executable, "-c", IN_TERMINAL, *TABBY_CORE, "chat", *map(str, arguments)]
        environment = os.environ | {"TERM": "xterm", "NO_COLOR": "", "INPUTRC": os.devnull}
        self.process = subprocess.Popen(command, stdin=other_end, cwd=folder, env=environment)
        os.close(other_end)
        self._unread = b""

    def read_until(self, text):
        deadline = time.monotonic() + 120
        while text.encode() not in self._unread:
            assert select.select([self._end], [], [], max(0, deadline - time.monotonic()))[0], self._unread
            try:
                self._unread += os.read(self._end, 65536)
            except OSError:
                pytest.fail(f"the command ended after {self._unread.decode()}")
        shown, _, self._unread = self._unread.partition(text.encode())
        return shown.decode().replace("\r\n", "\n")

    def type(self, keys):
        os.write(self._end, keys.encode())

    def send(self, line):
        self.type(line + "\r")
        return self.read_until(PROMPT)

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._end)


@pytest.fixture
def open_terminal(tmp_path, replay):
    terminals = []

    def open_terminal(*flags, **model):
        arguments = [model_folder(tmp_path, **model), "--remote-url", replay.url, *flags]
        terminals.append(Terminal(arguments, tmp_path))
        assert "/help" in terminals[-1].read_until(PROMPT)
        return terminals[-1]

    yield open_terminal
    for terminal in terminals:
        terminal.close()


@pytest.fixture
def pipe(invoke, tmp_path, replay):
    model_folder(tmp_path)
    return lambda given, *flags: invoke("chat", "model", "--set", f"remote_url={replay.url}", *flags, given=given)


def last_prompt(replay):
    return replay.requests[-1].body["prompt"]


def test_a_conversation_in_a_terminal(open_terminal, replay):
    terminal = open_terminal()

    replay.script = Script(text="<think>\nHm.\n</think>\n\nOne \x1b]0;title\x07\x9b2J.")
    shown = terminal.send("world" + CTRL_A + "Hello, ")
    assert "Hello, world<|im_end|>" in last_prompt(replay)
    assert "\x1b[2m[thinking]" in shown
    assert shown.endswith("\x1b[0mOne \\x1b]0;title\\x07\\x9b2J.\n\n")

    replay.script = Script(text="Two, and so on", end="hang")
    terminal.type(UP + " again\r")
    terminal.read_until("Two, and so on")
    terminal.type(CTRL_C)
    assert "Stopped." in terminal.read_until(PROMPT)
    wait_until(lambda: replay.stats["hung_up"] == 1)

    replay.script = Script(text="Three.")
    terminal.type('"""first\r')
    terminal.read_until("... ")
    assert "Three." in terminal.send('  /second"""')
    assert "world again<|im_end|>\n<|im_start|>assistant\nTwo, and so on<|im_end|>" in last_prompt(replay)
    assert "user\nfirst\n  /second<|im_end|>" in last_prompt(replay)

    replay.script = Script(status=400)
    assert "/retry sends" in terminal.send("/retry")
    replay.script = Script(text="Four.")
    terminal.send("/etc/hosts is what?")
    assert "Three." in last_prompt(replay)  # the retry that failed has left the old reply
    terminal.send("/retry")
    assert (last_prompt(replay).count("/etc/hosts"), "Four." in last_prompt(replay)) == (1, False)

    asked = len(replay.requests)
    for line in ("/clear", "/system Be brief.", "/think off", ""):
        terminal.send(line)
    assert "no command /nope" in terminal.send("/nope")
    assert "/think on|off" in terminal.send("/help")
    assert len(replay.requests) == asked
    terminal.send("Five?")
    assert last_prompt(replay) == (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nFive?<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )

    terminal.type(CTRL_D)
    assert terminal.process.wait(60) == 0


def test_a_full_context_forgets_the_oldest_turns_and_a_refused_message_forgets_none(open_terminal, replay):
    terminal = open_terminal("--context-length", 100, tokenizer=True)
    replay.script = Script(text="Yes.")
    assert "forgotten" not in terminal.send("one " * 25) + terminal.send("two")
    before = len(last_prompt(replay))
    assert "does not fit" in terminal.send("word " * 120)
    terminal.send("three")
    assert len(last_prompt(replay)) > before
    assert "the oldest turn is forgotten" in terminal.send("four " * 20)
    assert len(last_prompt(replay)) <= 75
    terminal.type("/exit\r")
    assert terminal.process.wait(60) == 0


def test_think_is_taken_for_a_model_that_reasons_in_messages_and_has_no_tags(open_terminal):
    terminal = open_terminal("--tool-format", "harmony", template=PLAIN + "{# <|channel|>analysis #}")
    assert "Reasoning is off." in terminal.send("/think off")


def test_a_terminal_chats_with_a_running_server_s_model(tmp_path, replay):
    model = {"model_name": model_folder(tmp_path, tokenizer=True), "remote_url": replay.url, "max_seq_len": 100}
    with serve({"model": model}, only=["remote", "admin", "hermes"]) as server:
        address = f"network.port={urlsplit(server.url).port}"
        with closing(Terminal(["--set", address, "--set", f"data_dir={tmp_path}"], tmp_path)) as terminal:
            assert f"model at {server.url}" in terminal.read_until(PROMPT)
            replay.script = Script(text="Two, and so on", end="hang")
            terminal.type("one " * 20 + "\r")
            terminal.read_until("Two, and so on")
            terminal.type(CTRL_C)
            assert "Stopped." in terminal.read_until(PROMPT)
            wait_until(lambda: replay.stats["hung_up"] == 1)

            replay.script = Script(text="Yes.")
            assert "does not fit" in terminal.send("word " * 120)
            assert "the oldest turn is forgotten" in terminal.send("four " * 40)
            length = len(last_prompt(replay))
            terminal.send("/think off")
            terminal.send("/retry")
            assert len(last_prompt(replay)) > length  # the template has closed the reasoning


def test_piped_input_is_one_message_and_only_the_answer_is_on_stdout(pipe, replay):
    replay.script = Script(text="<think>\nHm.\n</think>\n\nAt noon,\r\n\x1b[2Jthen.")
    result = pipe("\ufeff/clear\r\nWhen?\r\n".encode(), "--system", "Be brief.")
    assert (result.exit_code, result.stdout_bytes) == (0, b"At noon,\r\n\\x1b[2Jthen.\n")
    assert result.stderr == "[thinking]\nHm.\n[done thinking]\n\n"
    assert len(replay.requests) == 1
    assert "system\nBe brief.<|im_end|>\n<|im_start|>user\n/clear\nWhen?<|im_end|>" in last_prompt(replay)


def test_a_reply_that_is_cut_off_says_so(pipe, replay):
    replay.script = Script(text="At", finish="length")
    result = pipe("When?", "--set", "sampler_overrides.max_tokens=1")
    assert (result.exit_code, result.stdout, "cut off" in result.stderr) == (0, "At\n", True)
    assert replay.requests[-1].body["max_tokens"] == 1


@pytest.mark.parametrize(
    ("given", "script", "words"),
    [
        (b" \r\n", Script(), "the input is empty"),
        ("When?".encode("utf-16"), Script(), "not UTF-8"),
        (b"When?", Script(status=400), "scripted failure"),
        (b"When?", Script(text="At", end="die"), "engine"),
        (b"When?", Script(text="<think>Hm", finish="length"), "no answer"),
    ],
)
def test_a_failure_of_a_piped_chat_has_a_failing_status(pipe, replay, given, script, words):
    replay.script = script
    result = pipe(given)
    assert result.exit_code == 1
    assert words in str(result.exception)


def test_without_a_model_it_takes_the_config_s_first(invoke, tmp_path, replay):
    assert "Name a MODEL" in invoke("chat", given="When?").stderr
    model_folder(tmp_path)
    replay.script = Script(text="At noon.")
    (tmp_path / "config.yml").write_text(f"model: {{model_name: model, remote_url: '{replay.url}'}}")
    assert invoke("chat", given="When?").stdout == "At noon.\n"
