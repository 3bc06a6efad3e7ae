import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.support.sdks import named_events, scripted_stage

EVENT = TypeAdapter(RawMessageStreamEvent)
REQUEST = {"model": "model", "max_tokens": 500, "messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with scripted_stage(tmp_path_factory.mktemp("models")) as stage:
        yield stage


@pytest.fixture
def post(stage):
    def send(script="Done.", **body):
        stage.backend.play(script)
        return stage.http.post("/v1/messages", json=REQUEST | body)

    return send


@pytest.fixture
def events(post):
    """Return a function that streams a script and validates each event against the SDK's types."""

    def stream(script, **body):
        received = named_events(post(script, stream=True, **body))
        for event in received:
            EVENT.validate_python(event, strict=True)
        return received

    return stream


@pytest.fixture
def respond(post):
    def send(script="Done.", **body):
        response = post(script, **body)
        assert response.status_code == 200, response.text
        Message.model_validate(response.json(), strict=True)
        return response.json()

    return send
