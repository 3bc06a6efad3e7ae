import os
import stat

import pytest

from tabby_core.api import Route, SetupError, hookimpl
from tabby_core.http.keys.api_keys import ApiKeys
from tests.support.client import served


class ForgetfulPlugin:
    @hookimpl
    def tabby_routes(self, services):
        async def secret(request):
            return {"access": request.access}

        return [Route("GET", "/secret", secret)]


@pytest.fixture
def keyed(backend, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "api_tokens.yml").write_text("api_key: [first, second]\nadmin_key: root\n")
    config = {"model": {"model_name": folder, "backend": "scripted"}, "network": {"disable_auth": False}}
    with served(config, backend, ForgetfulPlugin()) as client:
        yield client


def test_every_route_but_health_and_the_playground_refuses_a_missing_or_wrong_key(keyed):
    routes = keyed.server.routes
    assert len(routes) > 25
    for route in routes:
        is_open = route.method == "GET" and (route.path in ("/", "/health") or route.path.startswith("/playground"))
        body = {key: {} for key in route.claims}
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"x-api-key": "wrong", "x-admin-key": ""}):
            status = keyed.request(route.method, route.path, headers=headers, json=body).status_code
            assert status == 401 or (is_open and route.access == "public"), route.path
        if route.access == "admin":
            assert keyed.request(route.method, route.path, headers={"x-api-key": "first"}, json=body).status_code == 403


@pytest.mark.parametrize(
    "headers",
    [
        {"Authorization": "bearer second"},
        {"x-api-key": "first"},
        {"x-admin-key": "root"},
        {"x-api-key": "first", "x-admin-key": "stale"},
    ],
)
def test_a_key_is_taken_in_any_of_the_headers(keyed, headers):
    assert keyed.get("/v1/models", headers=headers).status_code == 200


def test_a_route_is_for_the_admin_unless_it_says_otherwise(keyed):
    assert keyed.get("/secret", headers={"x-admin-key": "first"}).status_code == 403
    assert keyed.get("/secret", headers={"Authorization": "Bearer root"}).json() == {"access": "admin"}


def test_no_other_origin_is_allowed_by_default(keyed):
    headers = {"Origin": "https://elsewhere.example", "x-api-key": "first"}
    assert "access-control-allow-origin" not in keyed.get("/v1/models", headers=headers).headers


def test_without_keys_a_web_page_is_refused(client):
    assert client.get("/v1/models", headers={"Origin": "https://elsewhere.example"}).status_code == 403
    assert client.get("/v1/models", headers={"Origin": "null"}).status_code == 403
    assert client.get("/v1/models", headers={"Host": "rebound.example:5000"}).status_code == 403
    assert client.get("/v1/models", headers={"Origin": client.server.url}).status_code == 200
    for host in ("localhost:5000", "[::1]:5000", "127.0.0.1"):
        assert client.get("/v1/models", headers={"Host": host}).status_code == 200


def test_origins_and_hosts_can_be_allowed(backend):
    network = {"allowed_origins": ["https://ui.example"], "allowed_hosts": ["llm.example"]}
    with served({"network": network}, backend) as client:
        headers = {"Origin": "https://ui.example", "Host": "llm.example"}
        assert client.get("/v1/models", headers=headers).headers["access-control-allow-origin"] == "https://ui.example"
        preflight = client.options("/v1/chat/completions", headers=headers | {"Access-Control-Request-Method": "POST"})
        assert preflight.status_code == 204


def test_an_allowed_host_may_have_capitals(backend):
    with served({"network": {"allowed_hosts": ["Anns-Laptop.local"]}}, backend) as client:
        for host, status in (("Anns-Laptop.local:5000", 200), ("anns-laptop.local", 200), ("bobs.local", 403)):
            assert client.get("/v1/models", headers={"Host": host}).status_code == status


def test_keys_are_made_once_and_for_the_owner_alone(tmp_path, caplog):
    file = tmp_path / "api_tokens.yml"
    with caplog.at_level("INFO", "tabby_core"):
        ApiKeys(file)
        keys = ApiKeys(file)
    made = dict(line.split(": ") for line in file.read_text().splitlines())
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert [access_of(keys, [made[name]]) for name in ("api_key", "admin_key")] == ["user", "admin"]
    assert caplog.text.count(made["api_key"]) == 1


def access_of(keys, presented):
    key = keys.match(presented)
    return key.access if key else "public"


@pytest.mark.parametrize("key", ["0123", "1e10", "12345678901234567890123456789012", "true", "2026-01-01", "schlüssel"])
def test_a_key_is_read_as_it_is_spelled(tmp_path, key):
    (tmp_path / "keys.yml").write_bytes(f"\ufeffapi_key: {key}\r\nadmin_key:\r\n".encode())
    keys = ApiKeys(tmp_path / "keys.yml")
    assert (access_of(keys, [key.encode().decode("latin-1")]), access_of(keys, [""]), access_of(keys, ["None"])) == (
        "user",
        "public",
        "public",
    )


def test_a_changed_file_is_picked_up_and_a_broken_one_is_not(tmp_path):
    file = tmp_path / "keys.yml"
    file.write_text("api_key: old\n")
    keys = ApiKeys(file)
    for moment, text in enumerate(["api_key: new\n", "api_key: [\n"]):
        file.write_text(text)
        os.utime(file, (moment, moment))
        assert (access_of(keys, ["old"]), access_of(keys, ["new"])) == ("public", "user")
    with pytest.raises(SetupError, match="line 2"):
        ApiKeys(file)
