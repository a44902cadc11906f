"""The backend in this process, between a bridge made of queues and the stand-in library."""

import json
import queue
import sys
import threading
from dataclasses import asdict, dataclass, field

import pytest

from tests.embedded.checkpoints import save_random
from tests.llmapi.environment import REPOSITORY, STAND_IN, calls, set_fault, stand_in_environment
from tests.trt_engines.machine import enter_machine
from tgi_trtllm._backends.llmapi import BACKEND
from tgi_trtllm._backends.select import check_flags
from tgi_trtllm._contract import Capabilities, Grammar, Limits, Request
from tgi_trtllm._model.model import Model
from tgi_trtllm._options import BackendOptions, ModelOptions, RuntimeOptions

SECONDS = 120
# The tokenizer has the printable ASCII characters, then these. The model has a few ids more.
END_OF_TEXT, END_OF_TURN, MARKER = 94, 95, 96


@dataclass
class Answer:
    updates: list = field(default_factory=list)

    def __getattr__(self, name):
        return getattr(self.updates[-1], name)

    @property
    def tokens(self):
        return [token for update in self.updates for token in update.tokens]

    @property
    def ids(self):
        return [token.id for token in self.tokens]


class Backend:
    """Is the backend's `Port` and `Channel`, and the test's handle on it."""

    eos_token_ids = (END_OF_TEXT, END_OF_TURN)

    def __init__(self, model, options, environment):
        self.tokenizer_json = (model.folder / "tokenizer.json").read_text()
        self.environment = environment
        self.error = self.fatal = self.limits = None
        self.batches, self.stats, self.answers = [], {}, {}
        self._commands, self._changed = queue.SimpleQueue(), threading.Condition()
        self._thread = threading.Thread(target=self._run, args=(model, options), daemon=True)
        self._ended = False
        self._thread.start()
        self.wait(lambda: self.limits or self._ended)
        if self.error:
            raise self.error

    def submit(self, *requests):
        """Each is the keywords of a `Request`. They arrive together."""
        commands = []
        for keywords in requests:
            fields = asdict(Request(len(self.answers) + 1, **keywords))
            commands.append((fields.pop("id"), fields))
            self.answers[commands[-1][0]] = Answer()
        self._commands.put(commands)
        return [self.answers[id] for id, _ in commands]

    def generate(self, prompt, max_new_tokens=8, **keywords):
        [answer] = self.submit({"prompt": prompt, "max_new_tokens": max_new_tokens, **keywords})
        return self.finished(answer)

    def finished(self, answer):
        self.wait(lambda: answer.updates and answer.end)
        return answer

    def cancel(self, id):
        self._commands.put([(id, None)])

    def calls(self, name):
        return calls(self.environment, name)

    def set_fault(self, fault):
        set_fault(self.environment, fault)

    def wait(self, condition):
        with self._changed:
            for _ in range(SECONDS * 50):
                if self._changed.wait_for(condition, 0.02):
                    return
        raise TimeoutError(self.error or self.fatal)

    def close(self):
        self._commands.put(None)
        self._thread.join(SECONDS)
        assert not self._thread.is_alive()

    def _run(self, model, options):
        try:
            check_flags(BACKEND, RuntimeOptions(ModelOptions(model.id), "auto", options))
            BACKEND.run(self, model, options)
        except Exception as error:
            self.error = error
        self._ended = True

    def open(self, limits, capabilities, check, adapter_hooks, image_hooks):
        self.load_adapter, self.unload_adapter = adapter_hooks or (None, None)
        self.check = lambda kind, source: check(asdict(Grammar(kind, source)))
        self.capabilities, self.limits = Capabilities(**capabilities), Limits(**limits)
        return self

    def receive(self, wait):
        return self._commands.get()

    def send(self, ids, tokens, logprobs, updates):
        with self._changed:
            self.batches.append([update.id for update in updates])
            for update in updates:
                self.answers[update.id].updates.append(update)
            self._changed.notify_all()

    def report(self, stats):
        self.stats = dict(stats)

    def fail(self, reason):
        self.fatal = reason


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random checkpoint, and the same model in transformers."""
    from tokenizers import Tokenizer, decoders, models

    folder = tmp_path_factory.mktemp("tiny")
    reference = save_random(folder, "llama", vocab_size=100, num_hidden_layers=1)
    tokenizer = Tokenizer(models.BPE({chr(33 + id): id for id in range(END_OF_TEXT)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>", "<|turn|>", "<|marker|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|turn|>"}')
    return folder, reference


@pytest.fixture
def start(tiny, tmp_path, monkeypatch):
    """Starts the backend on one release of the stand-in."""
    folder, started = tiny[0], []

    def forget_library():
        for name in [name for name in sys.modules if name.partition(".")[0] == "tensorrt_llm"]:
            del sys.modules[name]

    def start(
        release="1.3.0rc3",
        *,
        folder=folder,
        file=None,
        config=None,
        fault=None,
        gpus=("9.0",),
        **options,
    ):
        environment = stand_in_environment(tmp_path, release, gpus)
        set_fault(environment, fault)
        enter_machine(monkeypatch, environment)
        for path in (REPOSITORY, STAND_IN, environment["STAND_IN_FOLDER"]):
            monkeypatch.syspath_prepend(path)
        forget_library()
        if file is not None:
            options["llmapi_options"] = tmp_path / "options.yaml"
            options["llmapi_options"].write_text(file)
        content = json.loads((folder / "config.json").read_text()) | (config or {})
        model = Model("tiny", "checkpoint", folder, content, folder, {})
        started.append(Backend(model, BackendOptions(**options), environment))
        return started[-1]

    yield start
    for running in started:
        running.close()
    forget_library()
