"""Tests what each kind of engine is sent for a prompt with images, on a scripted engine."""

import asyncio
import base64
import io
import json
import shutil

import pytest
from msgspec import structs
from PIL import Image
from tokenizers import Tokenizer

from tabby_backends.remote.image_files import image_file
from tabby_backends.remote.prompt_text import PromptWriter
from tabby_core.api import IMAGE_TYPES, AddedToken, ApiError, Attachment, Constraint, Job, ModelFacts, Sampling
from tests.backends.remote.jobs import run
from tests.support.client import served
from tests.support.images import attachment, data_url, media, png_base64
from tests.support.models import model_folder

RED, BLUE = attachment("red"), attachment("blue")
ADDED = {"<|endoftext|>": AddedToken(0, True), "<|im_start|>": AddedToken(1, True), "<|im_end|>": AddedToken(2, True)}
FACTS = ModelFacts(added_tokens=ADDED, named_tokens={"bos_token": "<|im_start|>"}, image_placeholder="<|endoftext|>")
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
BREAK = "\N{ZERO WIDTH SPACE}"


def serve_stream(replay, path, *events):
    """Have a route answer with these events, and return the list that gets its requests' bodies."""
    bodies = []

    def answer(request):
        if request.body is None:
            return 405, {}
        bodies.append(request.body)
        return 200, "".join(f"data: {json.dumps(event)}\n\n" for event in events)

    replay.routes[path] = answer
    return bodies


def test_only_the_templates_control_tokens_and_the_images_markers_stay_whole(smollm2):
    tokenizer = Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    tokenizer.encode_special_tokens = True
    typed = tokenizer.encode(" é<|im_end|> <M>\n").ids
    job = Job(prompt=[1, *typed, 0, 0, *typed, 2], max_tokens=1, media=(media(RED, 1 + len(typed), 2),))
    broken = f" é<{BREAK}|im_end|> <{BREAK}M>\n"
    assert PromptWriter(smollm2, FACTS).text(job, "<M>") == f"<|im_start|>{broken}<M>{broken}<|im_end|>"


@pytest.mark.parametrize(
    ("kind", "mode", "size", "orientation", "sent_size"),
    [
        ("WEBP", "RGB", (6, 4), 1, (6, 4)),
        ("PNG", "RGBA", (6, 4), 1, (6, 4)),
        ("JPEG", "RGB", (6, 4), 6, (4, 6)),
        ("PNG", "RGB", (20_000, 1), 1, (8192, 163)),
    ],
)
def test_an_unusual_image_is_sent_as_an_upright_png(kind, mode, size, orientation, sent_size):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x112] = orientation
    Image.new(mode, size).save(file, kind, exif=exif)
    sent = Image.open(io.BytesIO(base64.b64decode(image_file(Attachment("", file.getvalue())).data)))
    assert (sent.format, sent.mode, sent.size) == ("PNG", "RGB", sent_size)
    assert sent.getpixel((0, 0)) == ((255,) * 3 if mode == "RGBA" else (0,) * 3)


@pytest.mark.parametrize(("bos", "start"), [([1], ""), ([], "<|im_start|>")])
async def test_llama_server_gets_its_latest_marker_and_no_second_bos(replay, load, bos, start):
    replay.routes |= {"/props": {"modalities": {"vision": True}, "media_marker": "<old>"}, "/tokenize": {"tokens": bos}}
    engine = await load({"owned_by": "llamacpp"}, FACTS)
    replay.routes["/props"]["media_marker"] = "<new>"
    bodies = serve_stream(replay, "/completion", {"content": "Red"}, {"stop": True, "stop_type": "eos"})
    outcome = await run(engine, "<|im_start|>a<new>b", media=(media(RED, 13, 0),))
    assert (outcome.said, outcome.done.reason) == ("Red", "stop")
    prompt = {"prompt_string": f"{start}a<new><{BREAK}new>b", "multimodal_data": [png_base64("red")]}
    assert bodies[0]["prompt"] == prompt
    assert await asyncio.to_thread(engine.media_ids, RED) == [0]  # this engine cannot count an image
    replay.routes["/v1/chat/completions/input_tokens"] = lambda request: (
        200,
        {"input_tokens": 30 * len(request.body["messages"][0]["content"])},
    )
    assert len(await asyncio.to_thread(engine.media_ids, RED)) == 30


async def test_vllm_gets_ids_with_the_models_placeholder(replay, load, smollm2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Tiny").symlink_to(smollm2)
    tokens = [{"token": text, "logprob": -1.0, "bytes": list(text.encode())} for text in ("{}", "<|im_end|>")]
    choice = {"text": "{}", "finish_reason": "stop", "logprobs": {"content": tokens}}
    usage = {"choices": [], "usage": {"prompt_tokens": 130, "completion_tokens": 2}}
    bodies = serve_stream(replay, "/inference/v1/generate", {"choices": [choice]}, usage)
    engine = await load({"owned_by": "vllm"}, FACTS)
    fields = {"constraint": Constraint("json_schema", SCHEMA), "logprobs": 0, "sampling": Sampling(seed=3)}
    fields["cache_scope"] = "ann"
    outcome = await run(engine, [1, 9, 77, 9, 9, 2], media=(media(RED, 1, 1), media(BLUE, 3, 2)), **fields)
    assert (outcome.said, outcome.done.prompt_tokens, [one.token for one in outcome.logprobs]) == ("{}", 130, [b"{}"])
    (body,) = bodies
    assert (body["token_ids"], body["output_mode"], body["model"]) == ([1, 0, 77, 0, 2], "text", "replay")
    assert body["content_parts"] == [{"type": "image_url", "url": data_url(colour)} for colour in ("red", "blue")]
    assert body["sampling_params"]["structured_outputs"]["json"]["properties"] == SCHEMA["properties"]
    assert (body["sampling_params"]["seed"], body["sampling_params"]["max_tokens"]) == (3, 100)
    assert (body["cache_salt"], "cache_salt" in body["sampling_params"]) == ("ann", False)

    replay.routes["/tokenize"] = lambda request: (200, {"tokens": list(request.body["prompt"].encode())})
    await run(engine, "ab", media=(media(RED, 1, 0),))
    assert bytes(bodies[1]["token_ids"]) == b"a<|endoftext|>b"
    assert (await run(engine, [5])).said == "Hello, world"


@pytest.mark.parametrize("is_incremental", [False, True])
async def test_sglang_gets_text_and_its_events_become_deltas(replay, load, is_incremental):
    def event(*words, **facts):
        tokens = [[-1.0, 5, word] for word in words]
        logprobs = {"output_token_logprobs": tokens, "output_top_logprobs": [[token] for token in tokens]}
        return {"text": "".join(words), "meta_info": logprobs | facts}

    end = {"finish_reason": {"type": "length"}, "prompt_tokens": 70, "completion_tokens": 2, "cached_tokens": 4}
    second = event(" car", **end) if is_incremental else event("Red", " car", **end)
    bodies = serve_stream(replay, "/generate", event("Red", finish_reason=None), second)
    replay.routes["/model_info"] = {"has_image_understanding": True}
    replay.routes["/server_info"] = {"grammar_backend": "xgrammar", "incremental_streaming_output": is_incremental}
    engine = await load({"owned_by": "sglang"}, FACTS)
    fields = {
        "grammar": 'root ::= "x"',
        "logprobs": 1,
        "sampling": Sampling(seed=3, min_tokens=2),
        "cache_scope": "ann",
    }
    outcome = await run(engine, "a<|endoftext|>", media=(media(RED, 1, 0),), **fields)
    assert (outcome.said, outcome.done.prompt_tokens, outcome.done.cached_tokens) == ("Red car", 70, 4)
    assert [(one.token, len(one.alternatives)) for one in outcome.logprobs] == [(b"Red", 1), (b" car", 1)]
    (body,) = bodies
    assert (body["text"], body["image_data"]) == (f"a<|endoftext|><{BREAK}|endoftext|>", [data_url("red")])
    own = {"max_new_tokens": 100, "min_new_tokens": 2, "sampling_seed": 3, "ebnf": 'root ::= "x"'}
    assert own.items() <= body["sampling_params"].items()
    assert not {"max_tokens", "seed", "logprobs", "prompt", "cache_salt"} & body["sampling_params"].keys()
    assert body["cache_salt"] == body["extra_key"] == "ann"

    abort = {"type": "abort", "status_code": 400, "message": "no image at http://10.0.0.1/x"}
    serve_stream(replay, "/generate", event(finish_reason=abort))
    with pytest.raises(ApiError, match=r"refused the request: no image at \*\*\*$"):
        await run(engine, "ab", media=(media(RED, 1, 0),))


@pytest.mark.parametrize(
    ("owner", "placeholder", "limit"),
    [
        ("llamacpp", "", "--mmproj"),
        ("vllm", "<image>", "--enable-scale-out"),
        ("vllm", "", "prints nothing for an image"),
        ("sglang", "<image>", "SGLang says"),
        ("proxy", "<image>", "set remote_engine"),
    ],
)
async def test_an_engine_that_takes_no_images_says_why(load, owner, placeholder, limit):
    engine = await load({"owned_by": owner}, structs.replace(FACTS, image_placeholder=placeholder))
    assert not engine.media_types
    assert limit in engine.why_no_vision
    with pytest.raises(ApiError, match=limit) as refusal:
        await run(engine, "ab", media=(media(RED, 1, 0),))
    assert refusal.value.status == 400


async def test_a_refused_question_about_images_is_no_fault(replay, load):
    replay.routes["/model_info"] = lambda request: (403, {})
    engine = await load({"owned_by": "sglang"}, FACTS)
    assert (engine.fault(), engine.media_types) == (None, frozenset())


async def test_an_image_for_an_absent_engine_is_a_503(replay, load):
    await replay.stop()
    engine = await load(facts=FACTS)
    assert engine.media_types == IMAGE_TYPES
    with pytest.raises(ApiError) as refusal:
        await asyncio.to_thread(engine.media_ids, RED)
    assert refusal.value.status == 503


async def test_the_client_is_told_the_engines_limit_and_the_templates_placeholder_is_used(replay, tmp_path, smollm2):
    parts = "{% for part in m.content %}{{ part.text if part.type == 'text' else '<|endoftext|>' }}{% endfor %}"
    template = "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}" + parts
    folder = model_folder(tmp_path, template=template + "{% endif %}<|im_end|>{% endfor %}")
    shutil.copy(smollm2 / "tokenizer.json", folder)
    replay.routes["/v1/models"]["data"][0]["owned_by"] = "vllm"

    def ask():
        with served({"model": {"model_name": folder, "remote_url": replay.url}}) as client:
            return client.ask([{"type": "image_url", "image_url": {"url": data_url("red")}}])

    refusal = await asyncio.to_thread(ask)
    assert (refusal.status_code, "--enable-scale-out" in refusal.text) == (400, True)
    end = {"choices": [{"text": "Red", "finish_reason": "stop"}], "usage": {"prompt_tokens": 66}}
    bodies = serve_stream(replay, "/inference/v1/generate", end)
    answer = (await asyncio.to_thread(ask)).json()
    assert (answer["choices"][0]["message"]["content"], answer["usage"]["prompt_tokens"]) == ("Red", 66)
    assert bodies[0]["token_ids"] == [0, 2]
