"""A job's life, on an engine that misbehaves as scripted."""

import asyncio
import gc
import shutil
import ssl
import subprocess

import aiohttp
import pytest

from tabby_backends.remote import client
from tabby_core.api import ApiError, ContextOverflowError, Done, EngineError
from tabby_core.testing.engines import collect
from tests.backends.remote.jobs import run, start, until
from tests.support.replay_engine import ReplayEngine, Script

OVERFLOW = {"error": {"message": "This model's maximum context length is 8 tokens.", "code": 400}}


async def test_text_and_usage_arrive(load, replay):
    outcome = await run(await load(remote_api_key=" sk-secret\n"))
    assert (outcome.said, outcome.done) == ("Hello, world", Done("stop", 0, 1, 3))
    assert replay.requests[0].headers["authorization"] == "Bearer sk-secret"


async def test_many_jobs_run_at_once_and_each_gets_its_own(load, replay):
    engine = await load()
    texts = [f"answer {index} é🦙" for index in range(300)]
    outputs = await asyncio.gather(*(start(engine, Script(text=text, end="hang").embedded()) for text in texts))
    assert replay.stats["open"] == len(texts)
    await engine.close()
    outcomes = await asyncio.gather(*map(collect, outputs))
    assert [outcome.said for outcome in outcomes] == texts
    assert {outcome.end.status for outcome in outcomes} == {503}
    with pytest.raises(EngineError, match="unloaded"):
        await run(engine)


@pytest.mark.parametrize("script", [Script(status=400, body=OVERFLOW), Script(events=[OVERFLOW])])
async def test_an_overflow_comes_before_the_job_is_accepted(load, replay, script):
    replay.script = script
    with pytest.raises(ContextOverflowError):
        await run(await load())
    assert replay.stats["requests"] == 1


@pytest.mark.parametrize(("theirs", "ours"), [(400, 400), (429, 429), (401, 502), (500, 502)])
async def test_a_refusal_is_not_retried_and_hides_the_key(load, replay, caplog, theirs, ours):
    replay.script = Script(status=theirs, body={"error": {"message": "got Bearer sk-secret"}})
    with pytest.raises(ApiError) as caught:
        await run(await load(remote_api_key="sk-secret"))
    assert (caught.value.status, replay.stats["requests"]) == (ours, 1)
    assert "sk-secret" not in caught.value.message + caplog.text


@pytest.mark.parametrize("failure", [Script(status=503), Script(status=0, end="die"), Script(end="die")])
async def test_a_failure_before_the_first_token_is_retried(load, replay, failure):
    engine = await load(remote_retries=1)
    replay.queue.append(failure)
    assert (await run(engine)).said == "Hello, world"
    replay.queue.extend([failure, failure])
    with pytest.raises(EngineError):
        await run(engine)
    assert replay.stats["requests"] == 4


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ({"end": "die"}, 502),
        ({"end": "close"}, 502),
        ({"end": "hang"}, 504),
        ({"events": [{"error": {"message": "restarting", "code": 503}}]}, 503),
        ({"events": [{"error": {"message": "slow down", "code": 429}}]}, 429),
    ],
)
async def test_a_failure_after_the_first_token_is_not(load, replay, ending, status):
    replay.script = Script(text="Half an ans", **ending)
    outcome = await run(await load(remote_read_timeout=0.5))
    assert (outcome.said, outcome.end.status, replay.stats["requests"]) == ("Half an ans", status, 1)


async def test_an_engine_that_gives_no_status_times_out(load, replay):
    engine = await load(remote_read_timeout=0.5)
    replay.script = Script(status=0, end="hang")
    with pytest.raises(EngineError, match=r"nothing for 0\.5 s"):
        await run(engine)


async def test_the_timeout_is_for_silence_and_not_for_the_whole_answer(load, replay):
    replay.script = Script(text="x" * 24, size=1, delay=0.05)
    assert (await run(await load(remote_read_timeout=1))).done.completion_tokens == 24


async def test_a_long_prefill_is_accepted_and_can_be_cancelled(load, replay):
    replay.script = Script(end="hang")
    output = await start(await load())
    output.cancel()
    await until(lambda: replay.stats["hung_up"] == 1)


async def test_leaving_before_the_status_closes_the_connection(load, replay):
    replay.script = Script(status=0, end="hang")
    waiting = asyncio.create_task(run(await load()))
    await until(lambda: replay.stats["open"])
    waiting.cancel()
    await until(lambda: replay.stats["hung_up"] == 1)


async def test_cancelled_jobs_leave_nothing_behind(load, replay):
    replay.script = Script(text="x", end="hang")
    engine = await load()
    tasks = asyncio.all_tasks()
    for output in await asyncio.gather(*(start(engine) for _ in range(50))):
        output.cancel()
    await until(lambda: replay.stats["hung_up"] == 50 and asyncio.all_tasks() <= tasks)
    gc.collect()
    assert sum(type(thing) is aiohttp.ClientSession for thing in gc.get_objects()) <= 1  # the monitor may have one


async def test_a_reader_that_stalls_holds_the_engine_back_and_loses_nothing(load, replay):
    replay.script = Script(text="abcd" * 100, repeat=1000)
    output = await start(await load(remote_read_timeout=0.5))
    await asyncio.sleep(1)
    backlog = await output.take()
    assert len(backlog) < 5000
    rest = await collect(output)
    assert len(backlog) + len(rest.chunks) == rest.done.completion_tokens == 100_000


@pytest.mark.parametrize(
    ("answer", "problem"), [(b"SSH-2.0-OpenSSH\r\n", "not HTTP"), (b"HTTP/1.0 200 OK\r\n\r\n<html>", "not valid")]
)
async def test_something_else_at_the_address_is_a_clear_fault(load, answer, problem):
    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(answer)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        engine = await load(remote_url=f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        with pytest.raises(EngineError, match=problem):
            await run(engine)
        assert problem in engine.fault()


@pytest.fixture
def certificate(tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not on PATH")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    yield tmp_path / "cert", tmp_path / "key"
    client._tls_context.cache_clear()


async def test_https_needs_a_trusted_certificate(load, certificate, monkeypatch):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*certificate)
    async with ReplayEngine(Script(text="abcd", repeat=2000), tls=context) as secure:
        with pytest.raises(EngineError, match="CERTIFICATE_VERIFY_FAILED"):
            await run(await load(remote_url=secure.url, remote_retries=0))
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate[0]))
        client._tls_context.cache_clear()
        assert (await run(await load(remote_url=secure.url))).said == "abcd" * 2000
