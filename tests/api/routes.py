"""One way to ask every generating route, whole or streamed, so that a case runs on all of them."""

import json
from dataclasses import dataclass

import pytest

TGI_NAMES = {"max_tokens": "max_new_tokens", "response_format": "grammar"}


@dataclass
class Answer:
    text: str
    finish_reason: str
    prompt_tokens: int
    generated_tokens: int
    logprobs: list[float]


def events(response):
    """The JSON events of a stream, read as strictly as the strictest client does."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    lines = [line for line in response.text.splitlines() if line not in ("", ":")]
    assert all(line.startswith("data: ") for line in lines)
    if response.url.path.startswith("/v1/"):
        assert lines.pop() == "data: [DONE]"
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def whole(response):
    assert response.status_code == 200, response.text
    return response.json()


def chat_prompt(tokenizer, text):
    messages = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


@dataclass(frozen=True)
class Route:
    """Takes OpenAI's option names, and is greedy unless told otherwise."""

    path: str
    stream: bool

    def __str__(self):
        return f"{self.path.rpartition('/v1')[2].strip('/')}-{'stream' if self.stream else 'whole'}"

    @property
    def is_tgi(self):
        return self.path.startswith("/generate")

    @property
    def is_chat(self):
        return "chat" in self.path

    def reason(self, tgi_reason):
        return tgi_reason if self.is_tgi or tgi_reason == "length" else "stop"

    def post(self, server, prompt, **options):
        options = {"temperature": 0} | options
        if self.is_tgi:
            parameters = {TGI_NAMES.get(name, name): value for name, value in options.items()}
            body = {"inputs": prompt, "parameters": parameters | {"details": True}}
        else:
            body = {"stream": self.stream, "stream_options": {"include_usage": True}}
            if self.is_chat:
                body |= {"messages": [{"role": "user", "content": prompt}], "logprobs": True}
            else:
                body |= {"prompt": prompt, "logprobs": 0}
            body |= options
        return server.http.post(self.path, json=body)

    def ask(self, server, prompt, **options):
        response = self.post(server, prompt, **options)
        if self.is_tgi:
            return read_tgi_stream(response) if self.stream else read_tgi(response)
        return read_openai(events(response) if self.stream else [whole(response)])

    def ask_as_chat(self, server, tokenizer, text, **options):
        """Gives the model the same tokens on every route."""
        return self.ask(server, text if self.is_chat else chat_prompt(tokenizer, text), **options)


def read_tgi(response):
    answer = whole(response)
    details = answer["details"]
    return Answer(
        answer["generated_text"],
        details["finish_reason"],
        int(response.headers["x-prompt-tokens"]),
        details["generated_tokens"],
        [token["logprob"] for token in details["tokens"]],
    )


def read_tgi_stream(response):
    *earlier, last = received = events(response)
    assert [event["index"] for event in received] == list(range(1, len(received) + 1))
    assert all(event["generated_text"] is event["details"] is None for event in earlier)
    tokens = [event["token"] for event in received]
    text = "".join(token["text"] for token in tokens if not token["special"])
    assert last["generated_text"] == text
    details = last["details"]
    counts = details["input_length"], details["generated_tokens"]
    return Answer(text, details["finish_reason"], *counts, [token["logprob"] for token in tokens])


def read_openai(bodies):
    [identifier] = {body["id"] for body in bodies}
    assert len(identifier) > 20
    choices = [choice for body in bodies for choice in body["choices"]]
    assert all(choice["finish_reason"] is None for choice in choices[:-1])
    text, logprobs = "", []
    for choice in choices:
        if "text" in choice:
            text += choice["text"]
            logprobs += choice["logprobs"]["token_logprobs"]
        else:
            text += (choice.get("message") or choice["delta"])["content"]
            entries = choice["logprobs"]["content"] if choice["logprobs"] else []
            logprobs += [entry["logprob"] for entry in entries]
    if len(bodies) > 1:
        assert bodies[-1]["choices"] == []
        assert all(body.get("usage") is None for body in bodies[:-1])
    usage = bodies[-1]["usage"]
    counts = usage["prompt_tokens"], usage["completion_tokens"]
    assert usage["total_tokens"] == sum(counts)
    return Answer(text, choices[-1]["finish_reason"], *counts, logprobs)


RAW_ROUTES = [
    Route("/generate", stream=False),
    Route("/generate_stream", stream=True),
    Route("/v1/completions", stream=False),
    Route("/v1/completions", stream=True),
]
CHAT_ROUTES = [Route("/v1/chat/completions", stream) for stream in (False, True)]
on_raw_routes = pytest.mark.parametrize("route", RAW_ROUTES, ids=str)
on_every_route = pytest.mark.parametrize("route", RAW_ROUTES + CHAT_ROUTES, ids=str)
