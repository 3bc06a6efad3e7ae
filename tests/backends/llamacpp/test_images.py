"""Tests images on tiny random models: Qwen2-VL for M-RoPE positions, and Gemma 3 for non-causal attention."""

import ctypes
import io
import os
import random
import shutil
import sys

import huggingface_hub
import numpy as np
import pytest
from msgspec import structs
from PIL import Image

from tabby_core.api import IMAGE_TYPES, ApiError, Attachment, SetupError
from tabby_core.stepping.pass_times import PassTimes
from tabby_core.stepping.runner import Feed
from tabby_core.testing.engines import drive
from tests.backends.llamacpp.support import BACKEND, SpoiltCopy, job, open_runner
from tests.backends.llamacpp.tiny import TOKENS, write_tiny, write_tiny_projector
from tests.support.client import served
from tests.support.images import attachment, media

pytestmark = pytest.mark.llamacpp

SETTINGS = {"threads": 1, "isolate": False, "chunk_size": 24, "max_seq_len": 1024}
TEXT = random.Random(0).choices(range(3, len(TOKENS)), k=400)


def noise(seed, size=(32, 20)):
    file = io.BytesIO()
    Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1])).save(file, "PNG")
    return Attachment("image/png", file.getvalue())


FIRST, SECOND = noise(1), noise(2)


def write_pair(architecture, folder, **options):
    write_tiny_projector(architecture, folder / "mmproj-tiny-f32.gguf", **options)
    return write_tiny(architecture, folder / "tiny.gguf", context_length=1024)


@pytest.fixture(params=["qwen2vl", "gemma3"])
def file(request, tmp_path):
    return write_pair(request.param, tmp_path)


@pytest.fixture
def encoded(monkeypatch):
    """Has an item for each tile that a projector has encoded."""
    from llama_cpp import mtmd_cpp

    calls, encode = [], mtmd_cpp.mtmd_encode_chunk
    monkeypatch.setattr(mtmd_cpp, "mtmd_encode_chunk", lambda *arguments: calls.append(1) or encode(*arguments))
    return calls


def image_job(driver, pieces, max_tokens=6):
    """`pieces` are lists of ids and attachments."""
    prompt, places = [], []
    for piece in pieces:
        ids = driver.engine.media_ids(piece) if isinstance(piece, Attachment) else piece
        places += [media(piece, len(prompt), len(ids))] if isinstance(piece, Attachment) else []
        prompt += ids
    return structs.replace(job(prompt, max_tokens), media=tuple(places))


def library_logprobs(file, pieces, reply):
    """Return the reply's logprobs from the library's own class and mtmd's own loop, with nothing cached."""
    from llama_cpp import Llama, llama_pos
    from llama_cpp import mtmd_cpp as mtmd

    sizes = {"n_ctx": 1024, "n_batch": 1024, "n_ubatch": 1024, "n_threads": 1, "n_threads_batch": 1}
    llama = Llama(str(file), logits_all=True, verbose=False, **sizes)
    parameters, marker = mtmd.mtmd_context_params_default(), mtmd.mtmd_default_marker()
    parameters.n_threads = 1
    context = mtmd.mtmd_init_from_file(bytes(file.with_name("mmproj-tiny-f32.gguf")), llama.model, parameters)
    for piece in [*pieces, reply]:
        if not isinstance(piece, Attachment):
            llama.eval(piece)
            continue
        image, chunks, end = piece.image(), mtmd.mtmd_input_chunks_init(), llama_pos()
        bitmap = mtmd.mtmd_bitmap_init(*image.size, np.ctypeslib.as_ctypes(np.array(image).ravel()))
        text = mtmd.mtmd_input_text(marker, len(marker), False, True)
        assert not mtmd.mtmd_tokenize(context, chunks, ctypes.byref(text), (ctypes.c_void_p * 1)(bitmap), 1)
        assert not mtmd.mtmd_helper_eval_chunks(context, llama.ctx, chunks, llama.n_tokens, 0, 1024, False, end)
        llama.n_tokens = end.value
    logprobs = Llama.logits_to_logprobs(llama.scores[llama.n_tokens - len(reply) - 1 : llama.n_tokens - 1])
    mtmd.mtmd_free(context)
    llama.close()
    return logprobs[np.arange(len(reply)), reply]


def assert_right(file, pieces, outcome):
    assert outcome.done.reason == "length"
    expected = library_logprobs(file, pieces, outcome.token_ids)
    assert [entry.logprob for entry in outcome.logprobs] == pytest.approx(expected, abs=0.02)


def test_batches_edits_and_shared_prefixes_leave_the_librarys_logprobs(file, encoded):
    both = [TEXT[:20], FIRST, TEXT[20:50], SECOND, TEXT[50:80]]
    prompts = [
        [*both, TEXT[:5]],
        [*both[:4], TEXT[50:60], [1]],
        [*both[:2], TEXT[20:30], [1]],
        [TEXT[:20], SECOND, *both[2:]],
        [FIRST, FIRST, [5]],
        [TEXT[100:160]],
    ]
    with drive(BACKEND, file, SETTINGS) as driver:
        assert driver.engine.media_types == IMAGE_TYPES
        length = len(driver.engine.media_ids(FIRST))
        driver.run(image_job(driver, both))
        outcomes = driver.run_together([image_job(driver, pieces) for pieces in prompts])
    assert len(encoded) == 2
    cached = [outcome.done.cached_tokens for outcome in outcomes]
    assert cached == [80 + 2 * length, 60 + 2 * length, 30 + length, 20, 0, 0]
    for pieces, outcome in zip(prompts, outcomes, strict=True):
        assert_right(file, pieces, outcome)


def test_a_saved_state_and_rejected_drafts_keep_the_positions(file, tmp_path, encoded, monkeypatch):
    monkeypatch.setattr(PassTimes, "measured", lambda self: dict.fromkeys(range(1, 99), 1.0))
    pieces, settings = [TEXT[:40], FIRST, TEXT[40:80]], SETTINGS | {"disk_cache_dir": str(tmp_path / "cache")}
    with drive(BACKEND, file, settings) as driver:
        reply = driver.run(image_job(driver, pieces, 20)).token_ids
    with drive(BACKEND, file, settings) as driver:
        turn = image_job(driver, [*pieces, reply[:-1], [1]], 20)
        outcomes = [driver.run(turn)]
        outcomes.append(driver.run(structs.replace(turn, drafter=SpoiltCopy(outcomes[0].token_ids))))
    assert outcomes[0].done.cached_tokens > turn.media[0].start + turn.media[0].length
    assert len(encoded) == 1
    for outcome in outcomes:
        assert_right(file, [*pieces, reply[:-1], [1]], outcome)

    os.utime(file.with_name("mmproj-tiny-f32.gguf"), (1, 1))
    with drive(BACKEND, file, settings) as driver:
        assert driver.run(turn).done.cached_tokens == 0


def test_a_slot_that_was_cut_inside_an_image_goes_on_from_before_it(tmp_path):
    file = write_pair("qwen2vl", tmp_path)
    with open_runner(file, tmp_path / "mmproj-tiny-f32.gguf") as runner:
        ids = runner.media_ids(FIRST)
        runner.forward([Feed(0, 0, TEXT[:10], False), Feed(1, 0, TEXT[:10], False)])
        runner.forward([Feed(0, 10, ids, False, media=(media(FIRST, 10, len(ids)),))])
        runner.truncate(0, 10 + len(ids) // 2)
        runner.truncate(0, 10)
        cut, fresh = runner.forward([Feed(0, 10, TEXT[10:99], True), Feed(1, 10, TEXT[10:99], True)])
        assert cut == pytest.approx(fresh, abs=0.02)
        cut, fresh = runner.forward([Feed(0, 99, [5], True), Feed(1, 99, [5], True)])
        assert cut == pytest.approx(fresh, abs=0.02)


def test_a_non_causal_image_that_is_longer_than_a_usual_pass_is_read_whole(tmp_path):
    file, pieces = write_pair("gemma3", tmp_path, side=24), [TEXT[:5], FIRST, [5]]
    with drive(BACKEND, file, SETTINGS | {"isolate": True}) as driver:
        assert len(driver.engine.media_ids(FIRST)) > 24 * 24
        assert_right(file, pieces, driver.run(image_job(driver, pieces)))


def test_a_non_causal_image_that_no_pass_can_hold_is_refused(tmp_path):
    file = write_pair("gemma3", tmp_path)
    with open_runner(file, tmp_path / "mmproj-tiny-f32.gguf") as runner:
        runner._projector.longest_tile = 15
        with pytest.raises(ApiError, match="at most 15 at once: scale it down"):
            runner.media_ids(FIRST)


def test_max_image_tokens_scales_an_image_down(tmp_path):
    file, lengths = write_pair("qwen2vl", tmp_path), []
    for most in (None, 16):
        with drive(BACKEND, file, SETTINGS | {"max_image_tokens": most}) as driver:
            lengths.append(len(driver.engine.media_ids(attachment("red", (40, 40)))))
    assert lengths[0] - lengths[1] == 100 - 16


@pytest.mark.parametrize(("tiles_kept", "encodings"), [(0, 4), (1, 3), (2, 2)])
def test_the_cache_of_images_is_bounded(tmp_path, monkeypatch, encoded, tiles_kept, encodings):
    monkeypatch.setattr("tabby_backends.llamacpp.projector.CACHE_BYTES", tiles_kept * 16 * 64 * 4)
    with drive(BACKEND, write_pair("gemma3", tmp_path), SETTINGS) as driver:
        assert driver.run(image_job(driver, [FIRST, FIRST, SECOND, FIRST, [5]])).done.reason == "length"
    assert len(encoded) == encodings


def test_a_draft_model_leaves_the_reply_to_an_image_as_it_is(tmp_path):
    file, pieces = write_pair("qwen2vl", tmp_path), [TEXT[:5], FIRST, [5]]
    with drive(BACKEND, file, SETTINGS | {"draft_model_name": file.name}) as driver:
        asked = structs.replace(image_job(driver, pieces, 30), drafter=SpoiltCopy([]))
        assert driver.engine._runner.draft(asked.prompt, 3).tokens
        assert_right(file, pieces, driver.run(asked))


def test_vision_false_does_not_open_the_projector(tmp_path, caplog):
    (tmp_path / "mmproj-tiny-f16.gguf").write_text("broken")
    with drive(BACKEND, write_pair("gemma3", tmp_path), SETTINGS | {"vision": False}) as driver:
        assert not driver.engine.media_types
    assert "reads only text" not in caplog.text


@pytest.mark.parametrize(
    ("fault", "cause"), [("width", "mismatch between text model"), ("damage", "cannot load"), ("build", "without mtmd")]
)
def test_a_model_whose_projector_cannot_be_used_reads_text(tmp_path, monkeypatch, caplog, fault, cause):
    file = write_pair("gemma3", tmp_path, width=96 if fault == "width" else 64)
    if fault == "damage":
        os.truncate(tmp_path / "mmproj-tiny-f32.gguf", 5000)
    if fault == "build":
        monkeypatch.delitem(sys.modules, "tabby_backends.llamacpp.projector", raising=False)
        monkeypatch.delattr("llama_cpp.mtmd_cpp", raising=False)
        monkeypatch.setitem(sys.modules, "llama_cpp.mtmd_cpp", None)
    with drive(BACKEND, file, SETTINGS) as driver:
        assert not driver.engine.media_types
        assert driver.run(job([5])).completion_tokens == 8
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "tiny.gguf reads only text" in warning
    assert cause in warning


def test_the_key_names_a_projector_that_the_file_names_do_not_point_to(tmp_path, caplog):
    caplog.set_level("INFO")
    file = write_pair("gemma3", tmp_path)
    (tmp_path / "mmproj-tiny-f32.gguf").rename(tmp_path / "mmproj-other.gguf")
    with drive(BACKEND, file, SETTINGS) as driver:
        assert not driver.engine.media_types
    assert "set mmproj: mmproj-other.gguf" in caplog.text
    with drive(BACKEND, file, SETTINGS | {"mmproj": "mmproj-other.gguf"}) as driver:
        assert driver.engine.media_types
    with pytest.raises(SetupError, match="no projector 'absent'"), drive(BACKEND, file, {"mmproj": "absent"}):
        pass


@pytest.mark.parametrize("vision", ["auto", False])
def test_a_hub_models_projector_is_downloaded_unless_vision_is_off(tmp_path, monkeypatch, vision):
    hub, snapshot = tmp_path / "hub", tmp_path / "snapshot"
    for folder in (hub, snapshot):
        folder.mkdir()
    write_pair("gemma3", hub)
    files = sorted(file.name for file in hub.iterdir())

    def download(_repository, *, allow_patterns, **_options):
        for name in set(files) & set(allow_patterns):
            if not (snapshot / name).exists():
                shutil.copy(hub / name, snapshot)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: files)
    with served({"model": SETTINGS | {"model_name": "owner/repository", "vision": vision}}) as client:
        assert bool(client.server.services.registry.find("").engine.media_types) == bool(vision)
    assert (snapshot / "mmproj-tiny-f32.gguf").exists() == bool(vision)


def test_a_stream_goes_on_while_an_image_is_encoded(file, monkeypatch):
    monkeypatch.setattr("tabby_backends.common.image_encoder.SLICE_SECONDS", 0)
    pieces = [TEXT[:5], FIRST, [5]]
    with drive(BACKEND, file, SETTINGS) as driver:
        runner, answers = driver.engine._runner, []
        prepare = runner.prepare_media
        monkeypatch.setattr(runner, "prepare_media", lambda image: answers.append(prepare(image)) or answers[-1])
        of_text, of_image = driver.run_together([job(TEXT[:9], 40), image_job(driver, pieces)])
    assert answers.count(False) > 1
    assert_right(file, [TEXT[:9]], of_text)
    assert_right(file, pieces, of_image)
