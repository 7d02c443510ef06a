"""Keys, their scopes, and what a server without one refuses."""

import asyncio
import socket

import everkernel
import httpx
import openai
import pytest
from everkernel._arguments import parse_arguments
from everkernel._errors import UserError
from everkernel.server import _command, create_app, listen
from running_server import MODEL, serve, user

KEYS = ["sk-first-secret", "sk-second-secret", "sk-third-secret"]
BODY = {"model": MODEL, "messages": user("hello")}
ROUTES = [("POST", f"/v1/{route}") for route in ("chat/completions", "completions", "responses")]
ROUTES += [("GET", path) for path in ("/v1/models", f"/v1/models/{MODEL}", "/metrics")]


@pytest.fixture(scope="module")
def keyed(scripted):
    with serve(scripted, "--api-key", KEYS[0], environment={"EVERKERNEL_API_KEYS": ", ".join(KEYS[1:])}) as running:
        yield running


@pytest.mark.parametrize(("method", "path"), ROUTES)
def test_every_route_but_health_needs_a_key(keyed, method, path):
    for given in None, "Bearer", f"Bearer {KEYS[0][:-1]}", f"Basic {KEYS[0]}", KEYS[0], b"Bearer \xff":
        response = keyed.http.request(method, path, json=BODY, headers={"Authorization": given} if given else {})
        assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
    assert keyed.http.get("/health").json() == {"status": "ok"}


def test_prefixes_are_shared_only_under_one_key(keyed):
    def cached(key):
        with keyed.client(key) as client:
            completion = client.chat.completions.create(model=MODEL, messages=user("secret " * 9), max_tokens=1)
        return completion.usage.prompt_tokens_details.cached_tokens

    assert [cached(key) for key in KEYS] == [0, 0, 0]
    assert [cached(key) for key in KEYS] == [80, 80, 80]


def test_no_key_is_logged_or_repeated(keyed):
    with pytest.raises(openai.AuthenticationError) as raised:
        keyed.client("sk-wrong-secret").chat.completions.create(**BODY)
    headers = {"Authorization": f"bearer {KEYS[0]}", "Origin": "http://app.test", "Host": "models.test"}
    assert keyed.http.post(f"/v1/chat/completions?key={KEYS[1]}", json=BODY, headers=headers).status_code == 200
    said = [keyed.http.get(path, headers=headers).text for path in (f"/{KEYS[2]}", "/metrics")]
    assert "POST /v1/chat/completions 200" in keyed.log()
    assert "secret" not in "".join([keyed.log(), str(raised.value), *said])


@pytest.mark.parametrize(("method", "path"), ROUTES)
def test_a_web_page_cannot_use_a_server_without_a_key(server, method, path):
    pages = [{"Origin": origin} for origin in ("http://page.test", "null", server.url)]
    pages += [{"Host": f"{name}:{server.port}"} for name in ("page.test", "localhost.page.test", "127.0.0.1.page.test")]
    for headers in pages:
        assert server.http.request(method, path, json=BODY, headers=headers).status_code == 403
    asked = server.http.options(path, headers={"Origin": "http://page.test", "Access-Control-Request-Method": method})
    assert "access-control-allow-origin" not in asked.headers


def test_a_form_cannot_pass_for_json(server):
    response = server.http.post("/v1/chat/completions", json=BODY, headers={"Content-Type": "text/plain"})
    assert response.status_code == 415


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:80", "127.0.0.2:8000", "[::1]", "[::1]:8000"])
def test_every_name_of_loopback_is_welcome(server, host):
    assert server.http.get("/v1/models", headers={"Host": host}).status_code == 200


def test_the_waiver_admits_other_machines_but_no_web_page(engine):
    async def status(waived, **headers):
        # No socket is involved: the application is only told of this client.
        app = httpx.ASGITransport(create_app(engine, MODEL, allow_unauthenticated=waived), client=("192.0.2.1", 1))
        async with httpx.AsyncClient(transport=app, base_url="http://localhost") as client:
            return (await client.get("/v1/models", headers=headers)).status_code

    assert asyncio.run(status(False)) == 403
    assert asyncio.run(status(True, host="models.test")) == 200
    assert asyncio.run(status(True, origin="http://page.test")) == 403


def test_one_string_is_not_taken_for_a_key_of_each_letter(engine):
    with pytest.raises(everkernel.InvalidArgument, match="list"):
        create_app(engine, MODEL, keys="secret")


class WouldListenError(Exception):
    pass


@pytest.fixture
def start(monkeypatch):
    """Runs the command up to where it would open its socket."""

    def refuse(host, port):
        raise WouldListenError(f"{host}:{port}")

    monkeypatch.setattr(_command, "listen", refuse)
    monkeypatch.delenv("EVERKERNEL_API_KEYS", raising=False)
    return lambda *words: _command.serve(parse_arguments(["serve", *words]))


def test_the_default_is_loopback(start):
    with pytest.raises(WouldListenError, match=r"^127\.0\.0\.1:8000$"):
        start()


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "0", "192.0.2.1", "models.test"])
def test_any_other_address_needs_a_key_or_the_waiver(start, host):
    with pytest.raises(UserError, match=r"--api-key.*--allow-unauthenticated"):
        start("--host", host)
    for words in ["--api-key", "k"], ["--allow-unauthenticated"]:
        with pytest.raises(WouldListenError):
            start("--host", host, *words)


def test_an_empty_key_does_not_open_the_server(start, monkeypatch):
    with pytest.raises(everkernel.InvalidArgument, match="empty"):
        start("--api-key", "")
    monkeypatch.setenv("EVERKERNEL_API_KEYS", "")
    with pytest.raises(everkernel.InvalidArgument, match="empty"):
        start()


def test_a_port_in_use_is_found_before_the_model_is_looked_for(server):
    with pytest.raises(UserError, match="in use"):
        _command.serve(parse_arguments(["serve", "--model", "/no/such/model", "--port", str(server.port)]))


def test_a_connection_sends_at_once_and_gives_up_on_a_stalled_client():
    with listen(port=0) as listener, socket.create_connection(listener.getsockname()), listener.accept()[0] as accepted:
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 60_000
