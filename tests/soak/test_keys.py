"""Several keys send the same prompts at once, and none gets anything from another's."""

import random
from array import array
from concurrent.futures import ThreadPoolExecutor

import pytest

from tabby_core.runtime.prefixes import common_prefix
from tests.backends.exllamav3.jobs import QUICK
from tests.backends.exllamav3.stand_in import standing_in
from tests.backends.exllamav3.weights.models import write_random_llama
from tests.support.models import model_folder
from tests.support.team import CountingBackend, key_of, send_as, team_server

pytestmark = pytest.mark.soak

CALLERS = [(who, salt) for who in ("ann", "bob", "cy", "nobody") for salt in ("", "tenant")]


def prompts(count):
    """Prompts that share starts of many lengths, so that what a cache may find differs from one to the next."""
    generator = random.Random(0)
    made = [generator.choices(range(3, 200), k=300)]
    while len(made) < count:
        start = generator.choice(made)[: generator.randrange(300)] if generator.random() < 0.8 else []
        made.append(start + generator.choices(range(3, 200), k=300 - len(start)))
    return made


def check_that_each_finds_only_its_own(client, count):
    """Each caller sends all the prompts in an order of its own, and leaves during a fifth of them."""

    def run(caller):
        (who, salt), sent, found = caller, [], 0
        generator = random.Random(repr(caller))
        for prompt in generator.sample(prompts(count), count):
            body = {"prompt": prompt, "max_tokens": 4, "ban_eos_token": True, "cache_salt": salt}
            if generator.random() < 0.2:
                with send_as(who, client.server.url, body | {"stream": True}, "/v1/completions") as connection:
                    connection.recv(1)
            else:
                usage = client.post("/v1/completions", json=body, headers=key_of(who)).json()["usage"]
                cached = usage["prompt_tokens_details"]["cached_tokens"]
                assert (usage["prompt_tokens"], usage["completion_tokens"]) == (300, 4)
                assert cached <= max((common_prefix(array("i", prompt), earlier) for earlier in sent), default=0)
                found += cached
            sent.append(array("i", prompt))
        return found

    with ThreadPoolExecutor(len(CALLERS)) as pool:
        found = list(pool.map(run, CALLERS))
    print(f"\ncached tokens of each caller: {found}")
    assert min(found) > 0


def test_on_the_step_loop_with_eviction_to_the_disk(tmp_path):
    model = {"model_name": model_folder(tmp_path, tokenizer=True), "backend": "counting", "max_batch_size": 3}
    with team_server(tmp_path, {"model": model | {"disk_cache_dir": tmp_path / "cache"}}, CountingBackend()) as client:
        check_that_each_finds_only_its_own(client, 200)
    assert list((tmp_path / "cache").rglob("*.state"))


def test_on_exllamav3(tmp_path):
    with standing_in():
        model = {"model_name": write_random_llama(tmp_path / "tiny"), "backend": "exllamav3", **QUICK}
        sizes = {"max_seq_len": 512, "cache_size": 32768, "max_batch_size": 3}
        with team_server(tmp_path, {"model": model | sizes}) as client:
            check_that_each_finds_only_its_own(client, 30)
