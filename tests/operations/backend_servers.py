"""A small, quick server on each backend, all of which take faults in the same way."""

import json

from tests.executor import stand_in as executor
from tests.llmapi import environment as llmapi
from tests.operations.faulty import FaultyServer
from tests.support.models import copy_tokenizer, model_folder
from tests.support.server import Server

LIMIT, BATCH, CONTEXT = 20, 4, 2048
FLAGS = ["--max-concurrent-requests", LIMIT, "--max-batch-size", BATCH]
FLAGS += ["--max-total-tokens", CONTEXT]
TINY = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def tiny_model(folder):
    model = copy_tokenizer(folder / "model")
    config = json.loads((model_folder() / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | TINY))
    return ["--model-id", model, "--random-weights"]


class Embedded(FaultyServer):
    def __init__(self, folder):
        flags = ["--backend", "embedded", "--device", "cpu", *tiny_model(folder), *FLAGS]
        super().__init__(folder, *flags)

    def break_engine(self):
        self.inject("fail")


class LlmApi(FaultyServer):
    def __init__(self, folder):
        self._environment = llmapi.stand_in_environment(folder)
        # Nothing is built here, and the usual cache has the tokenizer prepared already.
        self._environment.pop("TGI_TRTLLM_CACHE", None)
        flags = ["--backend", "llmapi", *tiny_model(folder), *FLAGS]
        super().__init__(folder, *flags, env=self._environment)

    def break_engine(self):
        llmapi.set_fault(self._environment, "crash")


class Executor(Server):
    def __init__(self, folder):
        self._engine = executor.echo_engine(folder / "engine", step_seconds=0.002)
        environment = executor.stand_in_environment()
        super().__init__("--model-id", self._engine, *FLAGS, env=environment)

    def inject(self, fault):
        executor.set_fault(self._engine, fault)

    def recover(self):
        self.inject(None)

    def break_engine(self):
        self.inject("fail")
