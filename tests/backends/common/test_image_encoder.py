import pytest

from tabby_backends.common import image_encoder
from tabby_backends.common.image_encoder import ImageEncoder
from tabby_core.api import Attachment, Media

FIRST, SECOND, BROKEN = (Media(Attachment(data=data), 0, 1, data) for data in (b"first", b"second", b"broken"))


@pytest.fixture
def layers():
    return []


@pytest.fixture(params=[100, 1], ids=["cached", "larger than the cache"])
def encoder(request, monkeypatch, layers):
    """Each image has three layers, and a slice is one layer."""
    monkeypatch.setattr(image_encoder, "SLICE_SECONDS", 0)

    def encode(media):
        for layer in range(3):
            if layer:
                encoder.pause()
            layers.append(media.digest)
        if media is BROKEN:
            raise ValueError("it is broken")
        return media.digest.upper()

    encoder = ImageEncoder(encode, len, request.param)
    return encoder


def test_each_call_does_one_slice(encoder, layers):
    assert [(encoder.work_on(FIRST), len(layers)) for _ in range(4)] == [(False, 1), (False, 2), (True, 3), (True, 3)]
    assert encoder.result(FIRST) == b"FIRST"
    assert len(layers) == 3


def test_an_image_that_was_begun_is_finished_before_the_next(encoder, layers):
    encoder.work_on(FIRST)
    assert encoder.result(SECOND) == b"SECOND"
    assert layers == [b"first"] * 3 + [b"second"] * 3
    assert encoder.result(FIRST) == b"FIRST"


def test_a_failure_reaches_only_its_own_image(encoder):
    with pytest.raises(ValueError, match="it is broken"):
        encoder.result(BROKEN)
    encoder.work_on(BROKEN)
    assert encoder.result(FIRST) == b"FIRST"


def test_closing_leaves_no_thread_inside_the_model(encoder, layers):
    encoder.work_on(FIRST)
    encoder.close()
    assert len(layers) == 3
