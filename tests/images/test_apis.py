"""Each API's images become the prompt that transformers makes of them."""

import base64
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import psutil
import pytest

from tests.embedded.vision import IMAGE
from tests.images.checkpoints import inputs_of, picture, saved, user
from tgi_trtllm_client import Client, data_url

FIRST, SECOND = picture(0), picture(1, (20, 70))
CHAT = [user("Is", FIRST, "like", SECOND), {"role": "assistant", "content": "No."}, user(FIRST)]
CALL = {"type": "function", "function": {"name": "look", "arguments": {}}}
TOOL_CHAT = [
    user("Look."),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {**user("Here:", SECOND), "role": "tool"},
]
MARKER = "<|vision_start|><|image_pad|><|vision_end|>"


def url_of(image):
    return data_url(saved(image))


def part(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def respelt(message, image, text="text"):
    """`image` spells an image's part."""
    if isinstance(message["content"], str):
        return message
    parts = [
        image(one["image"]) if "image" in one else one | {"type": text}
        for one in message["content"]
    ]
    return message | {"content": parts}


def chat(server, *parts, **options):
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1, **options}
    return server.http.post("/v1/chat/completions", json=body)


def refusal(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


@pytest.fixture
def expected(processor):
    """A chat's prompt: its ids, and its text as the echo shows it."""

    def expected(messages):
        ids = inputs_of(processor, messages)["input_ids"][0].tolist()
        return ids, processor.tokenizer.decode(ids, skip_special_tokens=True)

    return expected


def test_chat_and_its_token_counts(seeing, expected):
    ids, _ = expected(CHAT)
    body = {"messages": [respelt(one, lambda image: part(url_of(image))) for one in CHAT]}
    options = {"max_tokens": 1, "n": 2, "temperature": 1, "return_token_ids": True}
    answer = seeing.http.post("/v1/chat/completions", json=body | options).json()
    assert (answer["prompt_token_ids"], answer["usage"]["prompt_tokens"]) == (ids, len(ids))
    assert seeing.http.post("/tokenize", json=body).json()["tokens"] == ids
    tokens = seeing.http.post("/chat_tokenize", json=body).json()["tokenize_response"]
    assert [token["id"] for token in tokens] == ids
    assert seeing.http.get("/info").json()["capabilities"]["images"] is True


def test_responses_with_a_stored_turn_and_a_tools_output(seeing, expected):
    def spell(message):
        as_part = lambda image: {"type": "input_image", "image_url": url_of(image)}  # noqa: E731
        return respelt(message, as_part, "input_text")

    responses = openai.OpenAI(base_url=f"{seeing.url}/v1", api_key="none").responses
    first = responses.create(model="m", input=[spell(CHAT[0])], max_output_tokens=2)
    second = responses.create(
        model="m", input=[spell(CHAT[2])], previous_response_id=first.id, max_output_tokens=1
    )
    said = {"role": "assistant", "content": first.output_text}
    assert second.usage.input_tokens == len(expected([CHAT[0], said, CHAT[2]])[0])

    ids, text = expected(TOOL_CHAT)
    items = [
        spell(TOOL_CHAT[0]),
        {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": spell(TOOL_CHAT[2])["content"]},
    ]
    answer = responses.create(model="m", input=items, max_output_tokens=len(ids))
    assert (answer.usage.input_tokens, answer.output_text) == (len(ids), text)


def test_anthropics_messages_and_tool_results(seeing, expected):
    def block(image):
        data = base64.b64encode(saved(image)).decode()
        return {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": data},
        }

    messages = anthropic.Anthropic(base_url=seeing.url, api_key="none").messages
    turns = [respelt(message, block) for message in CHAT]
    assert messages.count_tokens(model="m", messages=turns).input_tokens == len(expected(CHAT)[0])

    result = {"type": "tool_result", "tool_use_id": "c"}
    turns = [
        TOOL_CHAT[0],
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}],
        },
        {
            "role": "user",
            "content": [result | {"content": respelt(TOOL_CHAT[2], block)["content"]}],
        },
    ]
    ids, text = expected(TOOL_CHAT)
    answer = messages.create(model="m", messages=turns, max_tokens=len(ids))
    assert (answer.usage.input_tokens, answer.content[0].text) == (len(ids), text)


def test_tgis_markdown_through_the_sdk(seeing, processor, tmp_path):
    FIRST.save(tmp_path / "first.png")
    text = "A {} and ![](notes/b.png) and {}."
    inputs = processor(text=[text.format(MARKER, MARKER)], images=[FIRST, SECOND])
    ids = inputs["input_ids"][0]
    prompt = text.format(f"![]({data_url(tmp_path / 'first.png')})", f"![]({url_of(SECOND)})")
    with Client(seeing.url) as client:
        assert [token.id for token in client.tokenize(prompt)] == ids
        answer = client.generate(prompt, max_new_tokens=len(ids))
        assert [token.id for token in answer.details.tokens] == ids


def test_truncation_drops_an_image_whole_or_not_at_all(seeing, expected):
    ids, _ = expected([user(FIRST, SECOND)])
    parts, second = map(part, map(url_of, (FIRST, SECOND))), ids.index(IMAGE) + 25
    parts, kept = list(parts), len(ids) - second
    answer = chat(seeing, *parts, truncate_prompt_tokens=kept, return_token_ids=True).json()
    assert ids[second - 2] == IMAGE != ids[second]
    assert answer["prompt_token_ids"] == ids[second:]
    assert "through an image" in refusal(chat(seeing, *parts, truncate_prompt_tokens=kept - 5))


def test_base64_as_tools_write_it(seeing):
    file = saved(FIRST)
    for data in (base64.encodebytes(file), base64.urlsafe_b64encode(file).rstrip(b"=")):
        assert chat(seeing, part(f"DATA:image/jpeg;base64,{data.decode()}")).is_success


GOOD = part(url_of(FIRST))


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ([GOOD, part(data_url(saved(FIRST)[:300]))], "(number 2) that is damaged or cut short"),
        ([part(data_url(saved(FIRST, "BMP")))], "is not a JPEG, PNG, GIF or WebP file"),
        ([part("data:image/png;base64,")], "is not a JPEG"),
        ([part("data:image/png;base64,%%%")], "is not valid base64"),
        ([part("photo.png")], "is not a URL"),
        ([{"type": "image_url"}], "no `image_url`"),
        ([part(url_of(picture(0, (300, 1))))], "cannot take: 300 x 1 pixels"),
        ([part(url_of(picture(0, (101, 100))))], "101 x 100 pixels, more than --max-image-pixels"),
        ([GOOD] * 13, "13 image(s), and --max-images is 12"),
        ([part(data_url(bytes(60_000)))] * 2, "past --max-image-bytes"),
        ([part(url_of(picture(0, (64, 64)).convert("1")))] * 12, "maximum context length"),
        ([part(url_of(picture(0, (100, 100)).convert("1")))] * 9, "80,000 pixels in all"),
        ([GOOD, {"type": "text", "text": MARKER}], "holds `<|image_pad|>` 2 time(s)"),
        ([{"type": "text", "text": MARKER}], "has 0 image(s)"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_image_fails_only_its_request(seeing, parts, reason, stream):
    assert reason in refusal(chat(seeing, *parts, stream=stream))
    assert chat(seeing, GOOD).is_success


def test_image_tokens_without_an_image_are_refused(seeing):
    answer = seeing.http.post("/v1/completions", json={"prompt": [5, IMAGE]})
    assert f"the image token {IMAGE}" in refusal(answer)


def test_a_text_model_refuses_by_name(synthetic_server):
    assert "SmolLM2-135M-Instruct takes only text" in refusal(chat(synthetic_server, GOOD))
    assert synthetic_server.http.get("/info").json()["capabilities"]["images"] is False
    body = {"inputs": "![](data:,x)", "parameters": {"max_new_tokens": 3}}
    assert synthetic_server.http.post("/generate", json=body).json()["generated_text"][:2] == "!["


def workers(server):
    (helper,) = psutil.Process(server.pid).children()
    return helper.children()


def test_earlier_images_and_text_need_no_worker(seeing):
    assert chat(seeing, GOOD).is_success
    stopped = workers(seeing)
    for worker in stopped:
        worker.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        new = pool.submit(chat, seeing, part(url_of(picture(77))))
        try:
            assert chat(seeing, GOOD, GOOD).is_success
            assert chat(seeing, {"type": "text", "text": "Hi"}).is_success
            assert not new.done()
        finally:
            for worker in stopped:
                worker.send_signal(signal.SIGCONT)
        assert new.result().is_success


def test_killed_workers_are_replaced(seeing):
    assert chat(seeing, GOOD).is_success
    killed = workers(seeing)
    for worker in killed:
        worker.kill()
    psutil.wait_procs(killed)
    assert chat(seeing, *(part(url_of(picture(seed))) for seed in range(80, 84))).is_success


def test_fetching_follows_redirects_among_listed_hosts(seeing, listed_host, expected):
    url = f"{listed_host.url}/redirect?to={listed_host.url}/picture"
    answer = chat(seeing, part(url), return_token_ids=True).json()
    assert answer["prompt_token_ids"] == expected([user(FIRST)])[0]


@pytest.mark.parametrize("secure_host", ["good"], indirect=True)
def test_fetching_over_https(seeing, listed_host, secure_host, expected):
    url = f"{secure_host.url}/picture"
    parts = part(url), part(f"{listed_host.url}/redirect?to={url}")
    answer = chat(seeing, *parts, return_token_ids=True).json()
    assert answer["prompt_token_ids"] == expected([user(FIRST, FIRST)])[0]


@pytest.mark.parametrize("secure_host", ["other", "unknown"], indirect=True)
def test_a_certificate_must_be_trusted_and_the_hosts_own(seeing, secure_host):
    assert "its host's certificate" in refusal(chat(seeing, part(f"{secure_host.url}/picture")))
    assert secure_host.paths == []


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("{unlisted}/picture", "is not on an http(s) host that --allowed-media-domains lists"),
        ("{by_name}/picture", "is on a host with no public address"),
        ("{listed}/redirect?to={unlisted}/picture", "redirects to a host that"),
        ("{listed}/redirect?to={by_name}/picture", "is on a host with no public address"),
        ("{listed}/loop", "redirects more than 5 times"),
        ("{listed}/missing?key=secret", "answered with status 404"),
        ("{listed}/large", "past --max-image-bytes"),
        ("file://{file}", "is not on an http(s) host"),
    ],
)
def test_fetching_stays_within_the_list(seeing, listed_host, unlisted_host, tmp_path, url, reason):
    FIRST.save(file := tmp_path / "first.png")
    by_name = f"http://localhost:{unlisted_host.server_port}"
    url = url.format(listed=listed_host.url, unlisted=unlisted_host.url, by_name=by_name, file=file)
    message = refusal(chat(seeing, part(url)))
    assert reason in message
    assert "secret" not in message + seeing.log
    assert unlisted_host.paths == []


@pytest.mark.slow
def test_a_killed_helper_is_started_again(seeing):
    (helper,) = psutil.Process(seeing.pid).children()
    killed = helper.children()
    for process in (*killed, helper):
        process.kill()
    while helper.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.01)
    assert chat(seeing, part(url_of(picture(90)))).is_success
