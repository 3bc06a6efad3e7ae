"""Drafts from the multi-token prediction heads of a tiny Qwen3.5, which is a hybrid, and a tiny GLM-4.5."""

import re

import pytest

from tabby_core.api import Output, Sampling, SetupError
from tabby_core.stepping.runner import Feed
from tabby_core.testing.engines import collect, drive
from tests.backends.llamacpp.support import (
    BACKEND,
    IN_PROCESS,
    ONE_THREAD,
    Copy,
    NoCopies,
    assert_logprobs,
    job,
    make_rows_free,
    open_runner,
    random_tokens,
)
from tests.backends.llamacpp.tiny import write_tiny, write_tiny_projector
from tests.benchmarks.streams import post
from tests.support.images import attachment, media
from tests.support.llama_server import llama_server

pytestmark = pytest.mark.llamacpp

PROMPT = random_tokens(90)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_tiny("qwen35", tmp_path_factory.mktemp("head") / "tiny.gguf")


@pytest.fixture(params=[("qwen35", 0), ("glm4moe", 2)], ids=lambda param: param[0])
def either_file(request, tmp_path):
    return write_tiny(request.param[0], tmp_path / "tiny.gguf", experts=request.param[1])


def run_with_counts(driver, jobs):
    """Return the outcomes, and how many tokens were drafted and accepted in all."""

    async def scenario():
        outputs = [Output() for _ in jobs]
        for each, output in zip(jobs, outputs, strict=True):
            await driver.engine.submit(each, output)
        outcomes = [await collect(output) for output in outputs]
        return outcomes, sum(one.drafted_tokens for one in outputs), sum(one.accepted_tokens for one in outputs)

    return driver.wait(scenario())


def test_the_head_drafts_by_default_and_changes_no_output(either_file, monkeypatch):
    file = either_file
    make_rows_free(monkeypatch)
    hot = Sampling(temperature=0.8, seed=1)
    with drive(BACKEND, file, IN_PROCESS | {"speculation": False}) as driver:
        greedy, sampled = (driver.run(each).token_ids for each in (job(PROMPT, 60), job(PROMPT, 60, sampling=hot)))
    with drive(BACKEND, file, ONE_THREAD) as driver:
        (outcome,), drafted, accepted = run_with_counts(driver, [job(PROMPT, 60, sampling=hot, drafter=NoCopies())])
        assert outcome.token_ids == sampled
        assert 10 < accepted == pytest.approx(60 - driver.engine.forward_passes, abs=3)
        assert accepted < drafted
        assert driver.run(job(PROMPT, 60, drafter=NoCopies())).token_ids == greedy

        prompts = [PROMPT, PROMPT[:50], PROMPT[40:]]
        drafters = [Copy(greedy, range(7, 60, 9)), NoCopies(), NoCopies()]
        jobs = [job(prompt, 60, drafter=drafter) for prompt, drafter in zip(prompts, drafters, strict=True)]
        outcomes, _, accepted = run_with_counts(driver, jobs)
    assert accepted > 60
    for prompt, outcome in zip(prompts, outcomes, strict=True):
        assert_logprobs(file, prompt, outcome)


def drafts_of_a_reply(runner, prompt, steps, count=3):
    """Verify one draft after another, as llama-server does, and return them."""
    drafts, length = [], len(prompt)
    token = int(runner.forward([Feed(0, 0, prompt, True)])[0].argmax())
    for _ in range(steps):
        drafts.append(draft := runner.predict({0: token}, count)[0].tokens)
        written = [int(row.argmax()) for row in runner.forward([Feed(0, length, [token, *draft], True, count + 1)])]
        accepted = next((index for index in range(count) if written[index] != draft[index]), count)
        token, length = written[accepted], length + accepted + 1
        runner.truncate(0, length)
    return drafts


def test_the_head_proposes_what_llama_servers_does(file):
    flags = ("--spec-type", "draft-mtp", "--spec-draft-n-max", 3, "--spec-draft-p-min", 0, "--verbose")
    for seed in range(3):  # Each prompt gets a new server, whose head has no hidden state left from another.
        prompt = random_tokens(90, seed)
        with llama_server(*flags, model=file, context=256, slots=1) as server:
            post(server.url + "/completion", {"prompt": prompt, "n_predict": 40, "temperature": 0})
            theirs = re.findall(
                r"draft candidate +0, pos +\d+: +(\d+)", (server.folder / "log").read_text(errors="replace")
            )
        with open_runner(file) as runner:
            ours = [token for draft in drafts_of_a_reply(runner, prompt, 8) for token in draft]
        assert ours == list(map(int, theirs[:24]))


def prediction(runner, slot):
    draft = runner.predict({slot: 7}, 4)[0]
    return [*draft.tokens, *draft.chances]


def test_the_heads_memory_follows_chunks_rejections_copies_and_saved_states(either_file):
    with open_runner(either_file, chunk_size=96) as runner:
        runner.forward([Feed(0, 0, PROMPT, False)])
        expected = pytest.approx(prediction(runner, 0), rel=0.01)
        assert prediction(runner, 0) == expected
        runner.forward([Feed(2, 0, PROMPT[:9], False), Feed(1, 0, PROMPT[:70], False)])
        runner.forward([Feed(1, 70, PROMPT[70:88], False), Feed(2, 9, [5], False)])
        runner.forward([Feed(1, 88, [*PROMPT[88:], 3, 4], True, 4)])
        runner.truncate(1, 90)
        runner.copy(1, 3, 90)
        runner.restore(4, runner.save(1))
        for slot in (1, 3, 4):
            assert prediction(runner, slot) == expected
        other, same = runner.predict({2: 7, 3: 7}, 4)
        assert [*other.tokens, *other.chances] != expected
        assert [*same.tokens, *same.chances] == expected


def test_the_head_goes_on_from_a_slot_that_was_cut_or_copied_in_part(tmp_path):
    with open_runner(write_tiny("glm4moe", tmp_path / "tiny.gguf", experts=2)) as runner:
        runner.forward([Feed(0, 0, PROMPT, False), Feed(2, 0, [*PROMPT[:70], *PROMPT[:9]], False)])
        runner.copy(0, 1, 70)
        runner.truncate(0, 70)
        runner.forward([Feed(slot, 70, PROMPT[:9], False) for slot in (0, 1)])
        # The hidden state at the cut is lost, which changes one of the head's 79 entries.
        assert prediction(runner, 0) == pytest.approx(prediction(runner, 1), rel=0.01)
        assert prediction(runner, 0) == pytest.approx(prediction(runner, 2), abs=0.05)


def test_a_state_that_was_saved_without_the_head_has_another_key(file):
    with open_runner(file) as with_head, open_runner(file, draft_mode="disabled") as without:
        assert with_head.state_key != without.state_key


def test_the_head_goes_on_after_an_image(tmp_path):
    projector = write_tiny_projector("qwen2vl", tmp_path / "mmproj.gguf")
    with open_runner(write_tiny("qwen35", tmp_path / "tiny.gguf"), projector) as runner:
        ids = runner.media_ids(image := attachment("red", (32, 20)))
        runner.forward([Feed(0, 0, ids, False, media=(media(image, 0, len(ids)),))])
        runner.restore(1, runner.save(0))
        runner.forward([Feed(1, len(ids), [5, 6], False)])
        runner.forward([Feed(0, len(ids), [5, 6, 7], True, 3)])
        runner.truncate(0, len(ids) + 2)
        assert prediction(runner, 1) == pytest.approx(prediction(runner, 0), rel=0.01)
        runner.forward([Feed(0, len(ids) + 2, [7], True), Feed(1, len(ids) + 2, [7], True)])


@pytest.mark.parametrize(
    ("settings", "predicted"),
    [
        ({}, 7),
        ({"draft_mode": "mtp", "draft_num_tokens": 2}, 2),
        ({"draft_mode": "ngram"}, 0),
        ({"speculation": False}, 0),
    ],
    ids=str,
)
def test_the_keys_choose_the_head(file, settings, predicted):
    with open_runner(file, **settings) as runner:
        assert runner.max_predicted == predicted


@pytest.mark.parametrize(
    ("architecture", "head"),
    [("qwen35", False), ("qwen35", None), ("glm4", True)],
    ids=["none", "announced", "unusable"],
)
def test_a_file_without_a_usable_head_loads_unless_the_key_asks_for_one(tmp_path, architecture, head):
    file = write_tiny(architecture, tmp_path / "tiny.gguf", head=head)
    with open_runner(file) as runner:
        assert runner.max_predicted == 0
    with pytest.raises(SetupError, match=r"tiny\.gguf has no prediction head"), open_runner(file, draft_mode="mtp"):
        pass
