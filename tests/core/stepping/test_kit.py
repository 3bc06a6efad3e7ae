"""The backend kit passes a sound runner, and fails each runner that would corrupt output."""

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tabby_core.api import Backend, Draft, EngineError
from tabby_core.stepping.engine import SteppingEngine
from tabby_core.stepping.settings import SteppingSettings
from tabby_core.testing.backends import LENGTH, BackendConformance
from tabby_core.testing.engines import drive
from tests.core.stepping.toy import POISON, ToyRunner, greedy


class OneRow(ToyRunner):
    def forward(self, feeds):
        return super().forward(feeds)[-1:]


class Reversed(ToyRunner):
    def forward(self, feeds):
        return super().forward(feeds)[::-1]


class KeepsRejectedTokens(ToyRunner):
    def truncate(self, slot, length):
        if length < self._drafted.get(slot, 0) or len(self.passes[-1][0].tokens) != self.passes[-1][0].logit_rows:
            super().truncate(slot, length)


class KeepsItsLastToken(ToyRunner):
    """Empties a slot but for a fading trace, as a recurrent model does that resets only its count of tokens."""

    def __init__(self, **options):
        super().__init__(**options)
        self.traces = {}

    def truncate(self, slot, length):
        if self.slots[slot] and not length:
            self.traces[slot] = self.slots[slot][-1][0]
        super().truncate(slot, length)

    def forward(self, feeds):
        rows = super().forward(feeds)
        (feed,) = feeds
        return [np.roll(row, self.traces.get(feed.slot, 0)) if feed.position < 4 else row for row in rows]


class SavesNothing(ToyRunner):
    def save(self, slot):
        pass


class SavesNoBytes(ToyRunner):
    def save(self, slot):
        return b""


class RestoresNothing(ToyRunner):
    def restore(self, slot, state):
        pass


class CannotSave(ToyRunner):
    can_save = False


class HasDraftModel(ToyRunner):
    has_draft_model = True

    def draft(self, tokens, most, scope=""):
        return Draft(greedy(tokens, most), [0.9] * most)


class DraftModelRaises(HasDraftModel):
    def draft(self, tokens, most, scope=""):
        raise ZeroDivisionError


class HeadRaises(ToyRunner):
    max_predicted = 3

    def predict(self, next_tokens, count):
        raise ZeroDivisionError


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    characters = [*sorted(pre_tokenizers.ByteLevel.alphabet())[: POISON - 2], "Ġ", "Ċ"]
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(characters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def kit_for(runner, batch_invariant=True, **options):
    class ToyBackend(Backend):
        name, settings = "toy", SteppingSettings

        def score(self, source, settings):
            return 1

        def load(self, source, facts, settings, progress):
            return SteppingEngine.configured(lambda: runner(rows=8, **options), settings)

    kit = BackendConformance()
    kit.backend, kit.batch_invariant = ToyBackend(), batch_invariant
    return kit


def check_drafts(kit, folder, monkeypatch):
    with drive(kit.backend, folder) as driver:
        for right in (LENGTH, 2, 0):
            kit.test_a_draft_changes_no_output(driver, monkeypatch, right)


@pytest.mark.parametrize("rewinds", [True, False])
def test_a_sound_runner_passes(folder, monkeypatch, tmp_path, rewinds):
    kit = kit_for(ToyRunner, rewinds=rewinds)
    check_drafts(kit, folder, monkeypatch)
    kit.test_a_prompt_from_the_disk_cache_gives_the_same_output(folder, {}, tmp_path)


def test_a_slot_that_is_not_wholly_emptied_fails(folder):
    def check(runner):
        kit = kit_for(runner, rewinds=False)
        with drive(kit.backend, folder) as driver:
            kit.test_memory_that_is_used_again_keeps_nothing_of_its_last_job(driver)

    check(ToyRunner)
    with pytest.raises(AssertionError, match="after other jobs"):
        check(KeepsItsLastToken)


def test_one_row_for_a_draft_fails_the_job(folder, monkeypatch):
    with pytest.raises(EngineError, match="returned 1 rows of logits, and its feeds want 8"):
        check_drafts(kit_for(OneRow), folder, monkeypatch)


@pytest.mark.parametrize("batch_invariant", [True, False])
@pytest.mark.parametrize("runner", [Reversed, KeepsRejectedTokens])
def test_wrong_logits_for_a_draft_fail(folder, monkeypatch, runner, batch_invariant):
    with pytest.raises(AssertionError, match="differs with a draft"):
        check_drafts(kit_for(runner, batch_invariant), folder, monkeypatch)


@pytest.fixture
def runs_own_drafts(folder, monkeypatch, caplog):
    """Return a function that runs the kit's test on a runner, and says whether the kit did not skip it."""

    def run(runner):
        kit = kit_for(runner)
        with drive(kit.backend, folder) as driver:
            try:
                kit.test_its_own_drafts_change_no_output(driver, monkeypatch, caplog)
            except pytest.skip.Exception:
                return False
        return True

    return run


def test_only_a_runner_without_drafts_of_its_own_skips_their_test(runs_own_drafts):
    assert runs_own_drafts(HasDraftModel)
    assert not runs_own_drafts(ToyRunner)


@pytest.mark.parametrize("runner", [DraftModelRaises, HeadRaises])
def test_a_runner_whose_own_drafts_raise_fails(runs_own_drafts, runner):
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        runs_own_drafts(runner)


@pytest.mark.parametrize(
    ("weights", "error"),
    [
        (lambda source, settings: [], TypeError),
        (lambda source: [str(source.folder / "tokenizer.json")], AssertionError),
    ],
    ids=["another signature", "a whole path"],
)
def test_a_wrong_list_of_weights_fails(folder, weights, error):
    kit = kit_for(ToyRunner)
    kit.test_names_only_files_that_the_model_has(folder, {})
    kit.backend.weights = weights
    with pytest.raises(error):
        kit.test_names_only_files_that_the_model_has(folder, {})


@pytest.mark.parametrize(
    ("runner", "cause"),
    [(SavesNothing, "nothing was restored"), (SavesNoBytes, "after a restore"), (RestoresNothing, "after a restore")],
)
def test_a_state_that_is_lost_fails(folder, tmp_path, runner, cause):
    with pytest.raises(AssertionError, match=cause):
        kit_for(runner).test_a_prompt_from_the_disk_cache_gives_the_same_output(folder, {}, tmp_path)


def test_a_runner_that_cannot_save_is_not_asked_to(folder, tmp_path):
    with pytest.raises(pytest.skip.Exception, match="cannot save"):
        kit_for(CannotSave).test_a_prompt_from_the_disk_cache_gives_the_same_output(folder, {}, tmp_path)
