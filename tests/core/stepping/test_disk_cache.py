"""Prompts that outlive eviction and a restart."""

import pytest

from tabby_core.api import Job, Output, SetupError
from tabby_core.stepping.engine import SteppingEngine
from tabby_core.stepping.settings import SteppingSettings
from tabby_core.stepping.state_files import read_state, read_tokens
from tabby_core.testing.engines import collect
from tests.core.stepping.toy import GREEDY, Bench, ToyRunner, greedy, text

each_kind = pytest.mark.parametrize("rewinds", [True, False], ids=["rewinds", "recurrent"])


def files(folder):
    return sorted(folder.rglob("*.*"))


def cached_for(bench, prompt):
    output = bench.run(prompt, 5)
    assert output.token_ids == greedy(prompt, 5)
    return output.cached_tokens


def stored(folder, *prompts, **options):
    bench = Bench(disk=folder, **options)
    for prompt in prompts:
        bench.run(prompt, 5)
        bench.scheduler.cache.save_idle()


@each_kind
@pytest.mark.parametrize("ending", [[], [3, 4, 5]], ids=["same", "next turn"])
def test_a_prompt_survives_a_restart(tmp_path, rewinds, ending):
    stored(tmp_path, text(1, 300), rewinds=rewinds)
    assert cached_for(Bench(disk=tmp_path, rewinds=rewinds), text(1, 300) + ending) >= 290


@each_kind
def test_a_prompt_survives_eviction(tmp_path, rewinds):
    bench = Bench(disk=tmp_path, rewinds=rewinds, cache=700)
    assert [cached_for(bench, text(seed, 300)) > 290 for seed in (1, 2, 3, 4, 1)] == [False] * 4 + [True]


async def test_the_engine_stores_a_prompt_when_it_is_idle_and_the_rest_when_it_closes(tmp_path):
    async def ask(engine, prompt):
        await engine.submit(Job(prompt=prompt, max_tokens=2, sampling=GREEDY), output := Output())
        return (await collect(output)).done.cached_tokens

    def start():
        return SteppingEngine(
            lambda: ToyRunner(context=2000, cache=4000), SteppingSettings(disk_cache_dir=str(tmp_path))
        )

    first = start()
    await ask(first, text(1, 1500))
    await ask(first, text(1, 1500) + text(2, 100))
    await first.close()
    second = start()
    assert await ask(second, text(1, 1500) + text(2, 100)) == 1599
    await second.close()
    assert len(files(tmp_path)) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[:100],
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data: data[:7] + b"\x02" + data[8:],
        lambda data: data[:8] + b"\xff" * 4 + data[12:],
    ],
)
def test_a_damaged_entry_is_computed_again(tmp_path, damage):
    stored(tmp_path, text(1, 300))
    (file,) = files(tmp_path)
    file.write_bytes(damage(file.read_bytes()))
    assert (cached_for(Bench(disk=tmp_path), text(1, 300)), files(tmp_path)) == (0, [])


def test_a_file_of_version_1_opens(tmp_path):
    (file := tmp_path / "a").write_bytes(bytes.fromhex("54414242594b5601 02000000 9d4c470e 01000000 00010000 6b76"))
    assert (list(read_tokens(file)), read_state(file)) == ([1, 256], b"kv")


def test_another_model_does_not_get_the_state(tmp_path, monkeypatch):
    stored(tmp_path, text(1, 300))
    monkeypatch.setattr(ToyRunner, "state_key", "other weights")
    assert cached_for(Bench(disk=tmp_path), text(1, 300)) == 0


def test_the_store_is_bounded_private_and_leaves_other_files_alone(tmp_path):
    (tmp_path / "notes").write_bytes(bytes(10_000))
    stored(tmp_path, *(text(seed, 300) for seed in range(1, 5)), disk_bytes=3500)
    assert [(file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) for file in files(tmp_path)] == [
        (0o600, 0o700)
    ] * 2
    assert [cached_for(Bench(disk=tmp_path), text(seed, 300)) for seed in (1, 4)] == [0, 299]
    assert (tmp_path / "notes").exists()


def test_a_start_drops_what_a_kill_left_and_makes_the_folder_private_again(tmp_path):
    stored(tmp_path, text(1, 300))
    (file,) = files(tmp_path)
    file.with_name("killed.part").write_bytes(b"half")
    file.parent.chmod(0o755)
    Bench(disk=tmp_path)
    assert (files(tmp_path), file.parent.stat().st_mode & 0o777) == ([file], 0o700)


def test_a_disk_that_fails_fails_no_request(tmp_path, monkeypatch, caplog):
    def save_to(self, slot, tokens, path):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(ToyRunner, "save_to", save_to)
    stored(tmp_path, *(text(seed, 300) for seed in range(5)))
    assert (files(tmp_path), caplog.text.count("No space left")) == ([], 1)


def test_a_folder_that_cannot_be_made_is_an_error_at_load(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match="disk_cache_dir"):
        SteppingEngine(ToyRunner, SteppingSettings(disk_cache_dir=str(tmp_path / "file")))


def test_a_file_that_someone_removed_is_written_again(tmp_path):
    bench = Bench(disk=tmp_path)
    bench.run(text(1, 300), 5)
    for _ in range(2):
        bench.scheduler.cache.save_idle()
        (file,) = files(tmp_path)
        file.unlink()
