"""The conformance kit for backends. A plugin's tests subclass it under a name that starts with `Test`:

    class TestMine(BackendConformance):
        backend = MyBackend()
        model = Path("models/tiny")
        settings = {"max_seq_len": 1024}

Where the model or the settings come from other fixtures, override `model_path` or `model_settings`.
"""

import asyncio
import io
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import pytest
from PIL import Image

from tabby_core.api import (
    ApiError,
    Attachment,
    Backend,
    Chunk,
    Done,
    Draft,
    Drafter,
    IdLogprob,
    Job,
    Media,
    Output,
    Sampling,
)
from tabby_core.models.files.folder import local_source
from tabby_core.stepping.settings import SteppingSettings
from tabby_core.testing.engines import EngineDriver, Outcome, PlanController, collect, drive, parse_settings

LENGTH = 12  # the tokens of an ordinary job
LONG = 200  # those of a job that is still running when the test interrupts it
MOST_JOBS = 10  # that a test runs at once
STORED_LENGTH = 100  # the tokens of a prompt that the disk cache finds worth storing
ROUNDING = 0.25  # how far a logprob may move when the same tokens are computed in other passes


class BackendConformance:
    """The tests that every backend must pass. A test is skipped if the engine does not claim the ability it needs."""

    backend: ClassVar[Backend[Any]]
    model: ClassVar[Path]
    settings: ClassVar[Mapping[str, object]] = {}

    prompt = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10,"  # the model must continue this for at least 12 tokens
    batch_invariant = True  # set it to False if other jobs in the batch can change greedy output through rounding
    # Set this if the engine has a prefix cache. It is the most tokens of a cached prefix that may be computed again.
    cache_slack: int | None = None

    @pytest.fixture(scope="class")
    @classmethod
    def model_path(cls) -> Path:
        return cls.model

    @pytest.fixture(scope="class")
    @classmethod
    def model_settings(cls) -> Mapping[str, object]:
        return cls.settings

    @pytest.fixture(scope="class")
    @classmethod
    def driver(cls, model_path: Path, model_settings: Mapping[str, object]) -> Iterator[EngineDriver]:
        with drive(cls.backend, model_path, model_settings) as driver:
            yield driver

    def job(self, driver: EngineDriver, sampling: Mapping[str, Any] | None = None, **fields: Any) -> Job:
        """Return a short job, greedy if the engine allows. Skip the test if the engine lacks what the job needs."""
        engine = driver.engine
        if "generate" not in engine.tasks:
            pytest.skip("the engine does not generate")
        sampling = sampling or {}
        if missing := set(sampling) - engine.samplers:
            pytest.skip(f"the engine lacks {', '.join(sorted(missing))}")
        if "controller" in fields and not engine.takes_controller:
            pytest.skip("the engine takes no controller")
        greedy = {"temperature": 0.0} if "temperature" in engine.samplers else {}
        defaults: dict[str, Any] = {"prompt": driver.prompt(self.prompt), "max_tokens": LENGTH}
        samplers: dict[str, Any] = {**greedy, **sampling}
        return Job(**(defaults | fields), sampling=Sampling(**samplers))

    def test_states_what_it_can_do(self, driver: EngineDriver) -> None:
        assert driver.engine.fault() is None
        assert driver.engine.max_batch_size >= 1
        assert driver.engine.samplers <= set(Sampling.__struct_fields__)
        assert driver.engine.constraints <= {"json_schema", "regex", "grammar"}

    def test_names_only_files_that_the_model_has(self, model_path: Path, model_settings: Mapping[str, object]) -> None:
        backend, source = self.backend, local_source(Path(model_path))
        settings = parse_settings(backend, source, model_settings)
        named = {*backend.weights(source), *backend.variants(source).values(), *backend.extra_files(source, settings)}
        assert named <= set(source.files)

    def test_tells_two_images_apart_behind_the_same_words(self, driver: EngineDriver) -> None:
        words = driver.prompt(self.prompt)
        if "image/png" not in driver.engine.media_types or isinstance(words, str) or not driver.engine.gives_logprobs:
            pytest.skip("the engine lacks images, token ids or logprobs")

        def logprob_after(colour: str) -> float:
            file = io.BytesIO()
            Image.new("RGB", (64, 64), colour).save(file, "PNG")
            image = Attachment("image/png", file.getvalue())
            ids = driver.engine.media_ids(image)
            media = Media(image, start=len(words), length=len(ids), digest=image.digest())
            # Some text must follow an image. `logprobs=0` asks for the chosen tokens' logprobs, with no alternatives.
            outcome = driver.run(self.job(driver, prompt=words + ids + words[-2:], media=(media,), logprobs=0))
            return outcome.logprobs[0].logprob

        red, blue, red_again = map(logprob_after, ("red", "blue", "red"))
        # All images may have the same ids, so a cache that goes by ids alone would take blue for red.
        assert abs(red_again - red) < abs(blue - red)

    def test_embeds_each_input_as_it_would_alone(self, driver: EngineDriver) -> None:
        if "embed" not in driver.engine.tasks:
            pytest.skip("the engine does not embed")
        texts = [self.prompt * 3, "A cat.", self.prompt]
        together = driver.wait(driver.engine.embed(texts))
        assert len({tuple(vector) for vector in together}) == len(texts)
        for text, vector in zip(texts, together, strict=True):
            alone = driver.wait(driver.engine.embed([text]))[0]
            assert list(alone) == pytest.approx(list(vector), abs=0.02)

    def test_scores_each_document_in_its_place(self, driver: EngineDriver) -> None:
        if "rank" not in driver.engine.tasks:
            pytest.skip("the engine does not rank")
        query = "What do cats eat?"
        documents = ["Cats eat fish and mice.", self.prompt]
        first, second = driver.wait(driver.engine.rank(query, documents))
        assert first != second
        swapped = driver.wait(driver.engine.rank(query, documents[::-1]))
        assert list(swapped) == pytest.approx([second, first], abs=abs(first - second) / 4)

    @pytest.mark.parametrize("limit", [1, LENGTH])
    def test_stops_at_the_length_limit(self, driver: EngineDriver, limit: int) -> None:
        outcome = driver.run(self.job(driver, max_tokens=limit))
        assert (outcome.done.reason, outcome.completion_tokens) == ("length", limit)
        assert outcome.said

    def test_stops_before_a_stop_token(self, driver: EngineDriver) -> None:
        free = driver.run(self.job(driver))
        if isinstance(free.said, str):
            pytest.skip("the engine answers in text")
        stop = free.token_ids[3]
        stopped = driver.run(self.job(driver, stop_token_ids=frozenset({stop})))
        assert stopped.done.reason == "stop"
        assert stopped.token_ids == free.token_ids[: free.token_ids.index(stop)]

    def test_the_models_own_stop_token_ends_a_job_unseen(self, driver: EngineDriver) -> None:
        stops = driver.facts.stop_token_ids
        if not stops:
            pytest.skip("the model names no stop token")
        outcome = driver.run(self.job(driver, {"logit_bias": {stops[0]: 100.0}}, stop_token_ids=frozenset(stops)))
        assert outcome.done.reason == "stop"
        assert not outcome.said

    def test_a_seed_decides_the_output(self, driver: EngineDriver) -> None:
        driver.run(self.job(driver))  # fills the cache, so that each run below starts from the same state
        jobs = [self.job(driver, {"temperature": 2.0, "seed": seed}) for seed in (7, 7, 8)]
        first, again, other = (driver.run(job).said for job in jobs)
        assert first == again != other

    def test_concurrent_jobs_each_get_their_own_output(self, driver: EngineDriver) -> None:
        count = min(driver.engine.max_batch_size + 2, MOST_JOBS)
        prompts = [driver.prompt("Count.\n" * index + self.prompt) for index in range(count)]
        jobs = [self.job(driver, prompt=prompt, max_tokens=LENGTH - index) for index, prompt in enumerate(prompts)]
        together = driver.run_together(jobs)
        assert [outcome.completion_tokens for outcome in together] == [job.max_tokens for job in jobs]
        if self.batch_invariant:
            assert [outcome.said for outcome in together] == [driver.run(job).said for job in jobs]

    def test_cancelled_jobs_stop_and_give_up_their_places(self, driver: EngineDriver) -> None:
        async def scenario() -> None:
            outputs = [_CountingOutput() for _ in range(min(driver.engine.max_batch_size, MOST_JOBS))]
            for output in outputs:
                await driver.engine.submit(self.job(driver, max_tokens=LONG), output)
            await outputs[0].take()
            for output in outputs:
                output.cancel()
            assert (await driver.outcome(self.job(driver))).completion_tokens == LENGTH
            # The first job has given the engine time to notice. During the second, the cancelled ones get nothing.
            settled = [output.puts for output in outputs]
            assert (await driver.outcome(self.job(driver))).completion_tokens == LENGTH
            assert [output.puts for output in outputs] == settled

        driver.wait(scenario())

    def test_logit_bias_picks_a_token(self, driver: EngineDriver) -> None:
        token, *_ = _ordinary_ids(driver)
        outcome = driver.run(self.job(driver, {"logit_bias": {token: 100.0}}, max_tokens=3))
        assert driver.tokenizer is not None
        assert outcome.said in ([token] * 3, driver.tokenizer.pieces[token].decode() * 3)

    def test_a_banned_string_does_not_appear(self, driver: EngineDriver) -> None:
        if driver.tokenizer is None or "banned_strings" not in driver.engine.samplers:
            pytest.skip("the model has no tokenizer, or the engine lacks banned_strings")
        pieces = driver.tokenizer.pieces

        def text_of(outcome: Outcome) -> str:
            said = outcome.said
            return said if isinstance(said, str) else b"".join(pieces[id_] for id_ in said).decode(errors="replace")

        printable = re.search("[ -~]{3}", text_of(driver.run(self.job(driver))))
        if not printable:
            pytest.skip("the model writes no readable text")
        phrase = printable[0]
        outcome = driver.run(self.job(driver, {"banned_strings": (phrase,)}, token_bytes=pieces))
        assert outcome.completion_tokens == LENGTH
        assert phrase not in text_of(outcome)

    def test_reports_logprobs(self, driver: EngineDriver) -> None:
        if not driver.engine.gives_logprobs:
            pytest.skip("the engine gives no logprobs")
        outcome = driver.run(self.job(driver, logprobs=3))
        assert len(outcome.logprobs) == LENGTH
        for index, entry in enumerate(outcome.logprobs):
            assert entry.logprob <= 0
            assert len(entry.alternatives) == 3
            if isinstance(entry, IdLogprob):
                values = [logprob for _, logprob in entry.alternatives]
                assert values == sorted(values, reverse=True)
                assert entry.token_id == outcome.token_ids[index]

    @pytest.mark.parametrize("sampling", [{}, {"temperature": 1.5}, {"temperature": 1.0, "top_k": 1}], ids=str)
    def test_obeys_masks(self, driver: EngineDriver, sampling: Mapping[str, Any]) -> None:
        ids = _ordinary_ids(driver)
        plan = [[ids[step % 6], ids[step % 6 + 1]] for step in range(LENGTH)]  # two of the seven ids at each step
        controller = PlanController(plan)
        outcome = driver.run(self.job(driver, sampling, controller=controller))
        assert outcome.done.reason == "length"
        assert all(token in allowed for token, allowed in zip(outcome.token_ids, plan, strict=True))
        # an engine need not report the last token to the controller
        assert controller.accepted[: LENGTH - 1] == outcome.token_ids[:-1]

    def test_neither_a_ban_nor_a_bias_breaks_a_mask(self, driver: EngineDriver) -> None:
        banned, allowed, favoured, *_ = _ordinary_ids(driver)
        sampling = {"banned_tokens": (banned,), "logit_bias": {favoured: 100.0}}
        job = self.job(driver, sampling, controller=PlanController([[banned, allowed]] * LENGTH))
        assert driver.run(job).token_ids == [allowed] * LENGTH

    @pytest.mark.parametrize(("limit", "reason"), [(2, "length"), (LENGTH, "stop")])
    def test_forced_tokens_respect_stop_and_limit(self, driver: EngineDriver, limit: int, reason: str) -> None:
        *forced, stop = _ordinary_ids(driver)
        controller = PlanController([[token] for token in (*forced, stop)], forces=True)
        job = self.job(driver, controller=controller, max_tokens=limit, stop_token_ids=frozenset({stop}))
        outcome = driver.run(job)
        assert (outcome.token_ids, outcome.done.reason) == (forced[:limit], reason)

    @pytest.mark.parametrize("method", ["mask", "accept"])
    def test_a_controller_that_raises_ends_its_job_alone(self, driver: EngineDriver, method: str) -> None:
        def refuse(*_: object) -> None:
            raise ApiError("the grammar failed", status=422)

        controller = PlanController([])
        setattr(controller, method, refuse)
        jobs = [self.job(driver), self.job(driver, controller=controller), self.job(driver)]
        before, failed, after = driver.run_together(jobs)
        assert isinstance(failed.end, ApiError)
        assert (failed.end.status, failed.end.message) == (422, "the grammar failed")
        assert before.completion_tokens == after.completion_tokens == LENGTH
        assert driver.engine.fault() is None

    def test_a_second_turn_reports_its_cached_tokens(self, driver: EngineDriver) -> None:
        text = self._long_text(driver, "Take turns. ", (self.cache_slack or 0) + 32)
        prompt = driver.prompt(text)
        reply = driver.run(self.job(driver, prompt=prompt)).said
        # `known` is what the engine has seen, and the second prompt begins with it.
        known: list[int] | str
        if isinstance(reply, str):
            known = driver.prompt(text + reply)
            follow_up = driver.prompt(text + reply + "\n" + self.prompt)
        else:
            assert isinstance(prompt, list), "an engine without a tokenizer must answer in text"
            known = prompt + reply
            follow_up = known + prompt
        cached = driver.run(self.job(driver, prompt=follow_up, max_tokens=1)).done.cached_tokens
        assert 0 <= cached <= len(follow_up)
        if self.cache_slack is not None and isinstance(known, list):
            assert cached >= len(known) - self.cache_slack

    def test_a_prompt_is_reused_only_within_its_cache_scope(self, driver: EngineDriver) -> None:
        def cached(scope: str) -> int:
            job = self.job(driver, prompt=driver.prompt("A secret. " + self.prompt * 2), cache_scope=scope)
            return driver.run(job).done.cached_tokens

        assert [cached("ann"), cached("bob"), cached("cy")] == [0, 0, 0]

    def test_memory_that_is_used_again_keeps_nothing_of_its_last_job(self, driver: EngineDriver) -> None:
        # There are more jobs than slots. The prompt is short, because a recurrent model forgets during a long one.
        count = 2 * min(driver.engine.max_batch_size, MOST_JOBS) + 4
        logprobs = 0 if driver.engine.gives_logprobs else None
        fields = {"prompt": driver.prompt("1,"), "max_tokens": 3, "logprobs": logprobs}
        first, *later = (driver.run(self.job(driver, None, cache_scope=f"key {n}", **fields)) for n in range(count))
        for outcome in later:
            self._assert_alike(outcome, first, "after other jobs: check that truncate to 0 resets all state")

    @pytest.mark.parametrize("right", [LENGTH, 2, 0], ids=["right", "partly right", "wrong"])
    def test_a_draft_changes_no_output(self, driver: EngineDriver, monkeypatch: pytest.MonkeyPatch, right: int) -> None:
        drafted_tokens = self._compare_drafted(driver, monkeypatch, lambda known: _KnowingDrafter(known, right))
        assert drafted_tokens, "the engine takes a drafter, and verified none of its drafts"

    def test_its_own_drafts_change_no_output(
        self, driver: EngineDriver, monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture
    ) -> None:
        # A job whose drafter proposes nothing leaves the drafts to the engine's draft model or prediction head.
        drafted_tokens = self._compare_drafted(driver, monkeypatch, lambda _: _KnowingDrafter([], 0))
        # The step loop only logs a failed draft, since the job can go on without it.
        assert all(record.levelname != "ERROR" for record in caplog.records), caplog.text
        if not drafted_tokens:
            pytest.skip("the engine verified no draft of its own")

    def test_a_prompt_from_the_disk_cache_gives_the_same_output(
        self, model_path: Path, model_settings: Mapping[str, object], tmp_path: Path
    ) -> None:
        if not issubclass(self.backend.settings, SteppingSettings):
            pytest.skip("the backend is not on the step loop")

        def after_a_load() -> Outcome:  # each load starts with empty memory, so only the disk can have the prompt
            with drive(self.backend, model_path, {**model_settings, "disk_cache_dir": str(tmp_path)}) as driver:
                if not getattr(driver.engine, "has_disk_cache", False):
                    pytest.skip("the runner cannot save")
                prompt = driver.prompt(self._long_text(driver, "Keep this. ", STORED_LENGTH))
                return driver.run(self.job(driver, prompt=prompt, logprobs=0))

        computed, restored = after_a_load(), after_a_load()
        assert restored.done.cached_tokens, "nothing was restored: check save, restore and state_key, and see the log"
        self._assert_alike(restored, computed, "after a restore")

    def test_closing_ends_every_job(self, model_path: Path, model_settings: Mapping[str, object]) -> None:
        async def scenario(driver: EngineDriver) -> list[Outcome]:
            outputs = [Output() for _ in range(3)]
            for output in outputs:
                await driver.engine.submit(self.job(driver, max_tokens=LONG), output)
            await driver.close()
            return await asyncio.gather(*map(collect, outputs))

        with drive(self.backend, model_path, model_settings) as driver:
            for outcome in driver.wait(scenario(driver)):
                failed = isinstance(outcome.end, ApiError)
                # A job that had not finished by itself must end with an error.
                assert failed or outcome.done.reason == "stop" or outcome.completion_tokens == LONG

    def _long_text(self, driver: EngineDriver, start: str, tokens: int) -> str:
        text = start + self.prompt
        while len(driver.prompt(text)) < tokens:
            text += "\n" + self.prompt
        return text

    def _compare_drafted(
        self, driver: EngineDriver, monkeypatch: pytest.MonkeyPatch, drafter_for: Callable[[list[int]], Drafter]
    ) -> int:
        """Run a job plainly, and then with a drafter that is given that output. Return how many tokens were drafted."""
        if not driver.engine.takes_drafter:
            pytest.skip("the engine takes no drafter")
        # The step loop verifies a draft only if its timings promise a gain, so here every pass seems to cost the same.
        if pass_times := sys.modules.get("tabby_core.stepping.pass_times"):
            monkeypatch.setattr(pass_times.PassTimes, "measured", lambda *_: dict.fromkeys(range(1, 99), 1.0))
        logprobs = 0 if driver.engine.gives_logprobs else None
        plain = driver.run(self.job(driver, logprobs=logprobs))
        drafted = driver.run(self.job(driver, logprobs=logprobs, drafter=drafter_for(plain.token_ids)))
        self._assert_alike(drafted, plain, "with a draft")
        return drafted.drafted_tokens

    def _assert_alike(self, outcome: Outcome, expected: Outcome, when: str) -> None:
        """Compare the logprobs too, because a model may choose the same tokens from a wrong state."""
        assert outcome.done.reason == expected.done.reason, f"the job ends differently {when}"
        if self.batch_invariant:
            assert outcome.said == expected.said, f"the output differs {when}"
        for index, (entry, wanted) in enumerate(zip(outcome.logprobs, expected.logprobs, strict=True)):
            assert entry.logprob == pytest.approx(wanted.logprob, abs=ROUNDING), f"logprob {index} differs {when}"
            if outcome.token_ids[: index + 1] != expected.token_ids[: index + 1]:
                break  # rounding has tipped a close choice, so what follows cannot be compared


class _KnowingDrafter:
    """Drafts from the known output. The first `right` tokens of each draft are right, and the others are wrong."""

    def __init__(self, known: list[int], right: int) -> None:
        self._known = known
        self._right = right

    def propose(self, output: Sequence[int], most: int) -> Draft:
        coming = self._known[len(output) :][:most]
        tokens = coming[: self._right] + [abs(token - 1) for token in coming[self._right :]]
        return Draft(tokens, [1.0] * len(tokens))

    def finish(self, output: Sequence[int]) -> None:
        pass


class _CountingOutput(Output):
    puts = 0

    def put(self, item: Chunk | Done | ApiError) -> None:
        self.puts += 1
        super().put(item)


def _ordinary_ids(driver: EngineDriver) -> list[int]:
    """Return the ids of seven tokens that consist only of letters."""
    if driver.tokenizer is None:
        pytest.skip("the model has no tokenizer")
    return [token_id for token_id, piece in enumerate(driver.tokenizer.pieces) if piece.isalpha()][:7]
