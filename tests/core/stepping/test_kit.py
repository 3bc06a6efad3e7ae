"""The backend kit passes a sound runner, and fails each runner that would corrupt output."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tabby_core.api import Backend, EngineError
from tabby_core.stepping.engine import SteppingEngine
from tabby_core.stepping.settings import SteppingSettings
from tabby_core.testing.backends import LENGTH, BackendConformance
from tabby_core.testing.engines import drive
from tests.core.stepping.toy import POISON, ToyRunner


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


def test_one_row_for_a_draft_fails_the_job(folder, monkeypatch):
    with pytest.raises(EngineError, match="returned 1 rows of logits, and its feeds want 8"):
        check_drafts(kit_for(OneRow), folder, monkeypatch)


@pytest.mark.parametrize("batch_invariant", [True, False])
@pytest.mark.parametrize("runner", [Reversed, KeepsRejectedTokens])
def test_wrong_logits_for_a_draft_fail(folder, monkeypatch, runner, batch_invariant):
    with pytest.raises(AssertionError, match="differs with a draft"):
        check_drafts(kit_for(runner, batch_invariant), folder, monkeypatch)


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
