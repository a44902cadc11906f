"""`tgi-trtllm chat`."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from click.testing import CliRunner

import tgi_trtllm._cli.chat as chat
from tgi_trtllm._cli.app import app
from tgi_trtllm._errors import UserError


class Handler(BaseHTTPRequestHandler):
    """Thinks, then answers in capitals. Some messages ask for a fault."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.conversations.append([message["content"] for message in body["messages"]])
        said = body["messages"][-1]["content"]
        chunks = [{"choices": [{"delta": delta}]} for delta in ({"reasoning": "Hm"}, {})]
        chunks += [{"choices": [{"delta": {"content": letter}}]} for letter in said.upper()]
        ends = {"fail": [{"error": {"message": "no memory"}}], "drop": [], "odd": [[]]}
        chunks += ends.get(said, [{"choices": [{"delta": {}, "finish_reason": "stop"}]}])
        self.send_response(400 if said == "refuse" else 200)
        self.end_headers()
        events = "".join(f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n" for chunk in chunks)
        self.wfile.write(f":\n\n{events}data: [DONE]\n\n".encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def scripted():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        server.conversations = []
        server.command = ["chat", f"127.0.0.1:{server.server_port}", "--model", "m"]
        yield server
        server.shutdown()


def test_it_prints_what_the_server_answers(synthetic_server):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "鲸"}]
    body = {"messages": messages, "max_tokens": 5}
    [choice] = synthetic_server.http.post("/v1/chat/completions", json=body).json()["choices"]
    flags = ["--system-prompt", "Be brief.", "--max-tokens", "5", "-q", "鲸"]
    result = CliRunner().invoke(app, ["chat", "--url", f"{synthetic_server.url}/v1", *flags])
    assert (result.exit_code, result.stdout.partition("The answer reached")[0]) == (
        0,
        choice["message"]["content"] + "\n",
    )
    assert "token limit" in result.output


def test_each_line_continues_the_conversation_without_the_reasoning(scripted):
    lines = "a\u2028b\n\nc\n/clear\nd\n"
    result = CliRunner().invoke(app, [*scripted.command, "--system-prompt", "s"], input=lines)
    assert result.output == "Hm\nA\u2028B\nHm\nC\nHm\nD\n"
    first = ["s", "a\u2028b"]
    assert scripted.conversations == [first, [*first, "A\u2028B", "c"], ["s", "d"]]


@pytest.mark.parametrize(
    ("said", "message"),
    [("refuse", "400"), ("fail", "no memory"), ("drop", "before the answer"), ("odd", "a chunk")],
)
def test_an_answer_that_is_not_whole_is_an_error(scripted, said, message):
    with pytest.raises(UserError, match=message):
        app([*scripted.command, "-q", said], standalone_mode=False)


def test_at_a_terminal_a_refused_message_is_forgotten(scripted, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr(chat, "_typed_lines", lambda: iter(["a", "refuse", "b"]))
    app(scripted.command, standalone_mode=False)
    assert scripted.conversations[-1] == ["a", "A", "b"]
    assert capsys.readouterr().out == "A\nB\n"
