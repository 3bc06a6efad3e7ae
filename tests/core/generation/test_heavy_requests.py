"""Requests that would cost too much are refused, and never hold up the others."""

import asyncio
import time

import pytest

from tabby_core.api import ApiError, ContextOverflowError
from tabby_core.models.files.tokenizer import JsonTokenizer
from tabby_core.prompt.encoder import Encoder
from tabby_core.runtime import worker_task
from tabby_core.runtime.threads import run_in_worker
from tabby_core.runtime.worker_task import checkpoint, grammar_time_limit
from tabby_core.syntax.grammar import cache
from tabby_core.syntax.grammar.matcher import BYTES
from tabby_core.syntax.grammar.rules import GrammarTooLargeError
from tabby_core.syntax.grammar.trial import try_in_child
from tests.support.client import served
from tests.support.flat_backend import FlatBackend
from tests.support.models import PLAIN, model_folder
from tests.support.schemas.heavy import HEAVY, placements
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = model_folder(tmp_path_factory.mktemp("models"), template=PLAIN, tokenizer=True)
    config = {"model": {"model_name": folder, "backend": "flat", "isolate": False, "show_response_format": False}}
    with served(config | {"limits": {"max_grammar_seconds": 1}}, FlatBackend()) as client:
        yield client


@pytest.mark.parametrize("kind", HEAVY)
def test_a_huge_schema_pattern_or_grammar_is_served_or_refused(client, kind):
    for size in (5000, 10**6):
        response = client.ask(max_tokens=12, **placements(HEAVY[kind](size))[0])
        assert response.status_code in (200, 400), response.text


@pytest.mark.parametrize(
    "kind", ["many properties", "many members", "long maximum", "counted pattern", "chain of rules"]
)
def test_the_same_at_an_ordinary_size_is_served(client, kind):
    for fields in placements(HEAVY[kind](30)):
        assert client.ask(max_tokens=5, **fields).status_code == 200


def test_the_largest_safe_integer_is_no_limit_on_a_string(client):
    assert client.ask(max_tokens=5, json_schema={"type": "string", "maxLength": 2**53 - 1}).status_code == 200


@pytest.mark.parametrize("bias", [1e39, -1e308])
def test_a_huge_bias_is_only_a_strong_one(client, bias):
    text = client.chat(max_tokens=1, logit_bias={"40": bias}, temperature=0, allowed_tokens=[40, 41])["message"]
    assert text["content"] == ("8" if bias > 0 else "9")


def test_a_grammar_that_overflows_the_stack_ends_only_the_child():
    chain = "start: r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(50_000)) + 'r50000: "b"'
    with pytest.raises(GrammarTooLargeError, match="stack"):
        try_in_child(chain)
    assert try_in_child('start: "a"') < 2**23


def test_the_cache_of_grammars_is_bounded_by_their_size(monkeypatch):
    monkeypatch.setattr(cache, "try_in_child", lambda source: cache.CACHED_BYTES // 3)
    compile_ = cache.caching_compiler(BYTES)
    first, second, _ = (compile_(key, lambda: 'start: "a"') for key in "abc")
    assert (compile_("b", str) is second, compile_("a", lambda: 'start: "a"') is first) == (True, False)


def spin(seconds, log):
    try:
        with grammar_time_limit(seconds):
            log.append("started")
            while True:
                checkpoint()
    finally:
        log.append("ended")


async def test_grammar_work_has_a_time_limit():
    with pytest.raises(ApiError, match="max_grammar_seconds"):
        await run_in_worker(lambda: spin(0.05, []), compiles_grammars=True)


async def test_slow_work_blocks_neither_plain_nor_quick_requests_and_stops_when_cancelled(monkeypatch):
    monkeypatch.setattr(worker_task, "SLOW_AFTER_SECONDS", 0.001)
    log = []
    slow = [asyncio.create_task(run_in_worker(lambda: spin(600, log), compiles_grammars=True)) for _ in range(32)]
    await asyncio.to_thread(wait_until, lambda: log.count("started") == 32)
    for compiles in (False, True):
        assert await run_in_worker(time.monotonic, compiles_grammars=compiles)
    assert "ended" not in log
    for task in slow:
        task.cancel()
    await asyncio.to_thread(wait_until, lambda: log.count("ended") == 32)


@pytest.mark.parametrize("unit", ["12.5,", "a", "汉字", "1234567890"])
def test_text_without_spaces_is_encoded_in_pieces_and_only_as_far_as_needed(smollm2, unit):
    tokenizer, lengths = JsonTokenizer(smollm2 / "tokenizer.json"), []

    class Watched:
        def encode(self, text):
            lengths.append(len(text))
            return tokenizer.encode(text)

    with pytest.raises(ContextOverflowError):
        Encoder(Watched(), {}, (), ()).encode(unit * (8_000_000 // len(unit)), 8192)
    assert (max(lengths) < 300_000, sum(lengths) < 2_000_000) == (True, True)
