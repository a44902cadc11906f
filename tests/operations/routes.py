"""Every route that generates, and how each says that a request is over."""

import json
from typing import NamedTuple

PROMPT = "The ferry leaves at"


class Route(NamedTuple):
    api: str
    path: str
    stream: bool

    def __str__(self):
        return self.path + ("+stream" if self.stream else "")

    def body(self, tokens, prompt=PROMPT, **options):
        """Asks for exactly `tokens` tokens."""
        options = {"ignore_eos": True, **options}
        if self.api == "tgi":
            parameters = {"max_new_tokens": tokens, "details": True, **options}
            return {"inputs": prompt, "parameters": parameters}
        messages = [{"role": "user", "content": prompt}]
        usage = {"stream_options": {"include_usage": True}} if self.stream else {}
        fields = {
            "completions": {"prompt": prompt, "max_tokens": tokens, **usage},
            "chat": {"messages": messages, "max_tokens": tokens, **usage},
            "anthropic": {"messages": messages, "max_tokens": tokens},
            "responses": {"input": prompt, "max_output_tokens": tokens},
            "triton": {"text_input": prompt, "max_tokens": tokens},
        }
        return {"model": "tgi", "stream": self.stream, **fields[self.api], **options}

    def ending(self, status, text):
        """The number of tokens in the answer, or the error. Anything else fails an assertion."""
        if status != 200:
            return self._error(json.loads(text))
        if not self.stream:
            return self._count([json.loads(text)])
        data = [line[5:].strip() for line in text.split("\n") if line.startswith("data:")]
        done = data[-1] == "[DONE]"
        # A healthy stream is most of a soak, and its last two events say all that is needed.
        if '"error":{' not in text and '"error":"' not in text and self.api != "triton":
            assert done == (self.api in ("chat", "completions")), text
            return self._count([json.loads(event) for event in data[-2:] if event != "[DONE]"])
        events = [json.loads(event) for event in data if event != "[DONE]"]
        failed = [event for event in events if event.get("response", event).get("error")]
        if not failed:
            return self._count(events)
        assert failed == events[-1:], text
        return self._error(failed[0].get("response", failed[0]))

    def _count(self, events):
        last = events[-1]
        match self.api:
            case "tgi":
                return last["details"]["generated_tokens"]
            case "completions" | "chat":
                return last["usage"]["completion_tokens"]
            case "anthropic":
                assert last["type"] == ("message_stop" if self.stream else "message")
                return events[0]["usage"]["output_tokens"]
            case "responses":
                return last.get("response", last)["usage"]["output_tokens"]
        logprobs = [event["output_log_probs"] for event in events]
        return sum(len(value) if isinstance(value, list) else 1 for value in logprobs)

    def _error(self, body):
        if self.api in ("tgi", "triton"):
            assert ("error_type" in body) == (self.api == "tgi"), body
            message = body["error"]
        else:
            assert self.api != "anthropic" or body["type"] == "error", body
            message = body["error"]["message"]
        assert isinstance(message, str), body
        return message


GENERATE = Route("tgi", "/generate", False)
GENERATE_STREAM = Route("tgi", "/generate_stream", True)
COMPLETIONS = Route("completions", "/v1/completions", False)
CHAT = Route("chat", "/v1/chat/completions", False)
CHAT_STREAM = CHAT._replace(stream=True)
MAIN_ROUTES = [
    GENERATE,
    GENERATE_STREAM,
    COMPLETIONS,
    COMPLETIONS._replace(stream=True),
    CHAT,
    CHAT_STREAM,
]
ROUTES = [
    *MAIN_ROUTES,
    *(Route("anthropic", "/v1/messages", stream) for stream in (False, True)),
    *(Route("responses", "/v1/responses", stream) for stream in (False, True)),
    Route("triton", "/v2/models/ensemble/generate", False),
    Route("triton", "/v2/models/ensemble/generate_stream", True),
]
