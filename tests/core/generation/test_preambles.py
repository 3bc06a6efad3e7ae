"""An agent's instructions and tools survive a restart with no set-up, and the log explains a prompt that misses."""

import re
import stat

import pytest

from tabby_core.api import Conversation, Message
from tabby_core.models.files.tokenizer import read_tokenizer
from tabby_core.prompt.landmarks import Landmarks
from tabby_core.stepping.state_files import read_tokens
from tests.support.conversations import agent_tools
from tests.support.files import needs_shared, shared_models
from tests.support.inspection import TIDE, calling, result, shared_model, user
from tests.support.team import CountingBackend, key_of, team_server
from tests.support.waiting import wait_until

RULES = " ".join(f"Rule {number} is to be brief." for number in range(150))


@pytest.fixture
def start(tmp_path, smollm2):
    def start(sections=None, **keys):
        config = {"model": {"model_name": smollm2, "backend": "counting"} | keys, "data_dir": tmp_path / "data"}
        return team_server(tmp_path, config | (sections or {}), CountingBackend())

    return start


def usage_of(client, system, question, who="ann"):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    body = {"messages": messages, "tools": agent_tools(2), "max_tokens": 1}
    usage = client.post("/v1/chat/completions", json=body, headers=key_of(who)).json()["usage"]
    return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


def test_by_default_a_restart_keeps_the_preamble_privately_and_nothing_of_the_conversation(start, tmp_path, smollm2):
    with start() as client:
        usage_of(client, RULES, "Zanzibar is my password. " * 50)
    (file,) = (tmp_path / "data").rglob("*.state")
    stored = b"".join(map(read_tokenizer(smollm2).pieces.__getitem__, read_tokens(file))).decode()
    assert (RULES in stored, agent_tools(2)[1]["function"]["name"] in stored, "Zan" in stored) == (True, True, False)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file, *file.parents[:2])] == [0o600, 0o700, 0o700]
    with start() as client:
        assert usage_of(client, RULES, "Hello", who="bob")[1] == 0
        length, cached = usage_of(client, RULES, "Hello")
    assert length - cached < 12


def test_a_key_turns_the_store_off(start, tmp_path):
    with start(preamble_cache_size=0) as client:
        usage_of(client, RULES, "Hello")
    assert not (tmp_path / "data/preambles").exists()


def test_a_folder_that_cannot_be_made_costs_only_speed(start, tmp_path, caplog):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/preambles").touch()
    with start() as client:
        assert usage_of(client, RULES, "Hello")[1] == 0
    assert "will be read again after a restart" in caplog.text


@pytest.mark.parametrize("log_prompt", [False, True])
def test_the_log_says_where_a_long_prompt_parted_from_the_keys_own_earlier_one(start, caplog, log_prompt):
    with caplog.at_level("INFO", "tabby_core"), start({"logging": {"log_prompt": log_prompt}}) as client:
        usage_of(client, f"You help.\nIt is Monday. {RULES}", "Hello")
        usage_of(client, f"You help.\nIt is Monday. {RULES}", "Goodbye")
        usage_of(client, f"You help.\nIt is Tuesday. {RULES}", "Hello", who="bob")
        usage_of(client, f"You help.\nIt is Friday. {RULES}", "Hello")
    (line,) = (message for message in caplog.messages if "missed the cache" in message)
    assert "after 9 of its" in line
    assert "in line 3, within the instructions or the tools" in line
    assert ("Friday" in line, "Monday" in line) == (log_prompt, log_prompt)


def test_a_prompt_is_not_compared_with_a_later_one_whose_reply_ended_first(start, caplog):
    messages = [{"role": "system", "content": RULES}, {"role": "user", "content": "Hello"}]
    body = {"messages": messages, "tools": agent_tools(2), "stream": True}
    with caplog.at_level("INFO", "tabby_core"), start(max_batch_size=2) as client:
        with client.stream("POST", "/v1/chat/completions", json=body) as slow:
            lines = slow.iter_lines()
            next(line for line in lines if re.search(r'"content": ?"[^"]', line))
            assert usage_of(client, RULES, "Goodbye")[1] > 1024
        wait_until(lambda: caplog.text.count("first token") == 2)
    assert [message for message in caplog.messages if "missed the cache" in message] == []


@needs_shared
@pytest.mark.parametrize("name", [row["model"] for row in shared_models()])
def test_under_any_template_the_preamble_has_no_conversation_and_the_edges_are_the_users_message(name):
    chat, landmarks = shared_model(name).chat, Landmarks(lambda text: list(map(ord, text)))
    messages = [Message("system", RULES), user("Zfirst"), Message("assistant", "Zreply"), user("Zsecond")]
    messages += [calling(("call_1", '{"port": "Zport"}')), result("call_1", "Zresult")]
    conversation = Conversation(messages=messages, tools=(TIDE,))
    text = chat.render(conversation).head
    length = landmarks.preamble_length(conversation, lambda bare: chat.render(bare).head, text, list(map(ord, text)))
    first = min(text.index(word) for word in ("Zfirst", "Zreply", "Zsecond", "Zport", "Zresult") if word in text)
    assert length <= first
    if not name.startswith("Mistral"):  # these print the tools before the user's last message
        assert RULES in text[: length + 1]
    start, end = landmarks.turn_edges(conversation, text, len(text))
    assert text[start + 1 : end + 1] == "Zsecond"
