"""The API key and CORS."""

import pytest

from tests.operations.routes import CHAT, PROMPT, ROUTES
from tests.support.server import Server, run_cli

KEY = "Sesame-1234"
ORIGIN = "https://app.example"
PREFLIGHT = {
    "origin": ORIGIN,
    "access-control-request-method": "POST",
    "access-control-request-headers": "authorization,x-stainless-os",
}


@pytest.fixture(scope="module")
def guarded():
    flags = ["--auth-token", KEY, "--cors-allow-origin", ORIGIN + "/"]
    with Server("--backend", "synthetic", *flags, env={"LOG_LEVEL": "trace"}) as server:
        yield server


def test_every_documented_post_needs_the_key(guarded):
    paths = guarded.http.get("/api-doc/openapi.json").json()["paths"]
    posts = [path for path, methods in paths.items() if "post" in methods]
    assert {"/", "/tokenize", "/chat_tokenize", "/v1/chat/completions"} < set(posts)
    for path in posts:
        response = guarded.http.post(path, json={})
        assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer"), path


@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_the_key_opens_each_route_and_its_absence_is_an_error_of_the_api(guarded, route):
    def ending(headers):
        response = guarded.http.post(route.path, json=route.body(2), headers=headers)
        return route.ending(response.status_code, response.text)

    assert "API key" in ending({})
    assert ending({"authorization": f"Bearer {KEY}"}) == 2


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"authorization": f"bearer {KEY}"}, 200),
        ({"x-api-key": KEY}, 200),
        ({"authorization": f"Bearer {KEY.lower()}"}, 401),
        ({"authorization": f"Bearer {KEY[:-1]}"}, 401),
        ({"authorization": f"Bearer {KEY}5"}, 401),
        ({"authorization": f"Basic {KEY}"}, 401),
        ({"authorization": "Bearer"}, 401),
        ({"x-api-key": ""}, 401),
    ],
)
def test_only_the_exact_key_will_do(guarded, headers, status):
    assert guarded.http.post(CHAT.path, json=CHAT.body(1), headers=headers).status_code == status


def test_open_pages_and_the_fullest_log_hold_no_key_and_no_prompt(guarded):
    headers = {"x-api-key": KEY}
    guarded.http.post(CHAT.path, json=CHAT.body(2, top_p=PROMPT), headers=headers)
    guarded.http.post(f"/v1/ferry?key={KEY}", headers=headers)
    guarded.http.post(CHAT.path, json=CHAT.body(2), headers=headers | {"x-request-id": "last"})
    guarded.wait_for_log('request_id="last".* outcome')
    for path in ("/health", "/health/live", "/metrics", "/info", "/v1/models"):
        response = guarded.http.get(path)
        assert response.status_code == 200
        assert KEY not in response.text and "ferry" not in response.text
    assert KEY not in guarded.log and "ferry" not in guarded.log


def test_cors_answers_the_listed_origin_only(guarded):
    allowed = guarded.http.options(CHAT.path, headers=PREFLIGHT)
    assert allowed.status_code == 200
    assert allowed.headers["access-control-allow-origin"] == ORIGIN
    assert "authorization" in allowed.headers["access-control-allow-headers"]
    refusal = guarded.http.post(CHAT.path, headers={"origin": ORIGIN})
    assert (refusal.status_code, refusal.headers["access-control-allow-origin"]) == (401, ORIGIN)
    other = guarded.http.options(CHAT.path, headers=PREFLIGHT | {"origin": "https://other.example"})
    assert "access-control-allow-origin" not in other.headers


def test_cors_is_off_by_default(scripted):
    response = scripted.http.options(CHAT.path, headers=PREFLIGHT)
    assert not [name for name in response.headers if name.startswith("access-control")]


@pytest.mark.parametrize(
    ("flag", "value"),
    [("--api-key", " "), ("--cors-allow-origin", "app.example"), ("--otlp-endpoint", "a b")],
)
def test_a_bad_option_is_named(flag, value):
    result = run_cli("serve", "--model-id", "gpt2", "--backend", "synthetic", "-p", 0, flag, value)
    assert result.returncode != 0
    assert flag in result.stderr
