import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.sdks import named_events, scripted_stage

EVENT = TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with scripted_stage(tmp_path_factory.mktemp("models")) as stage:
        yield stage


@pytest.fixture
def events(stage):
    """Return a function that streams a script and validates each event against the SDK's types."""

    def stream(script, **body):
        stage.backend.play(script)
        received = named_events(stage.http.post("/v1/responses", json={"input": "Hi", "stream": True} | body))
        for number, event in enumerate(received):
            assert EVENT.validate_python(event, strict=True).sequence_number == number
        return received

    return stream


@pytest.fixture
def respond(stage):
    def post(script="Done.", **body):
        stage.backend.play(script)
        response = stage.http.post("/v1/responses", json={"input": "Hi"} | body)
        assert response.status_code == 200, response.text
        Response.model_validate(response.json(), strict=True)
        return response.json()

    return post
