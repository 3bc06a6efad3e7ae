"""Tests that the step loop feeds each image whole, and that no cache takes one image for another."""

import random

import pytest
from msgspec import structs

from tabby_core.api import IMAGE_TYPES, Attachment, Media
from tests.core.stepping import toy
from tests.core.stepping.toy import Bench, ToyRunner, greedy

IMAGE_ID, IMAGE_LENGTH = 98, 45  # an image is longer than a chunk


class SeeingRunner(ToyRunner):
    """Holds an image as the bytes of its data, in place of its ids. No text has those bytes' first value, 0."""

    media_types = IMAGE_TYPES

    def forward(self, feeds):
        if not any(feed.media for feed in feeds):
            return super().forward(feeds)
        (feed,), (image,) = feeds, feeds[0].media
        whole = (feed.position, list(feed.tokens), feed.wants_logits) == (image.start, [IMAGE_ID] * IMAGE_LENGTH, False)
        self._expect(whole and feed.position == len(self.slots[feed.slot]), "image fed wrongly")
        self.passes.append([structs.replace(feed, tokens=image.attachment.data)])
        self.slots[feed.slot] += [[value] for value in image.attachment.data]
        self._expect(self.held <= self.sizes.cache, "cache overflows")
        return []

    def truncate(self, slot, length):
        self._expect_outside_images(slot, length)
        super().truncate(slot, length)

    def copy(self, source, target, length):
        self._expect_outside_images(source, length)
        super().copy(source, target, length)

    def _expect_outside_images(self, slot, length):
        self._expect([0] not in self.slots[slot][max(length - IMAGE_LENGTH + 1, 0) : length], "image cut")


def add(bench, parts):
    """Submit a prompt whose parts are lists of ids, or numbers that stand for images. Return what must come out."""
    ids, meant, media = [], [], []
    for part in parts:
        if isinstance(part, int):
            data = bytes([0] + [part] * (IMAGE_LENGTH - 1))
            media.append(Media(Attachment(data=data), len(ids), IMAGE_LENGTH, data))
        ids += [IMAGE_ID] * IMAGE_LENGTH if isinstance(part, int) else part
        meant += data if isinstance(part, int) else part
    return bench.add(ids, 1, media=tuple(media)), greedy(meant, 1)


@pytest.fixture(autouse=True)
def seeing(monkeypatch):
    monkeypatch.setattr(toy, "ToyRunner", SeeingRunner)


def test_only_the_same_image_is_taken_from_memory_or_disk(tmp_path):
    words, cached = [5] * 70, []
    for image in (1, 2, 1):
        bench = Bench(disk=tmp_path)
        for _ in range(2):
            output, expected = add(bench, [words, image, words])
            bench.step(20)
            assert output.token_ids == expected
            cached.append(output.cached_tokens)
        bench.scheduler.cache.save_idle()
    assert cached == [0, 184, 70, 184, 184, 184]


def test_a_stream_gets_a_pass_after_each_slice_of_an_image():
    bench, slices = Bench(), []
    bench.runner.prepare_media = lambda image: slices.append(image) or slices.count(image) > 5
    stream = bench.add([5, 6], 30)
    first, second = add(bench, [1, [6]]), add(bench, [2, [6]])
    bench.step(5)
    assert len(slices) == len(bench.runner.passes) == 5
    bench.finish()
    for output, expected in (first, second, (stream, greedy([5, 6], 30))):
        assert output.token_ids == expected


@pytest.mark.parametrize("rewinds", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_random_conversations_with_images_come_out_right_in_a_full_cache(seed, rewinds):
    draw, bench, jobs = random.Random(seed), Bench(rewinds=rewinds, shares_copies=seed % 2, cache=700), []
    for _ in range(40):
        parts = [
            part for _ in range(draw.randint(1, 5)) for part in (draw.choice((1, 1, 2)), [5] * draw.choice((0, 3, 30)))
        ]
        jobs.append(add(bench, [*parts, [6]]))
        bench.step(draw.randint(0, 6))
    bench.step(300)
    assert [output.token_ids for output, _ in jobs] == [expected for _, expected in jobs]
    assert any(output.cached_tokens > IMAGE_LENGTH for output, _ in jobs) or not rewinds
    assert bench.runner.breaches == []
