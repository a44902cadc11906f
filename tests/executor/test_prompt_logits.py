"""An engine that gathers logits has a row for each token of a step, and of a scored prompt."""

from dataclasses import replace

import pytest

from tests.executor.stand_in import echo_engine
from tgi_trtllm._backends.executor.settings import executor_config
from tgi_trtllm._contract import Limits
from tgi_trtllm._options import BackendOptions
from tgi_trtllm._trt_engines.engine import TrtEngine

QWEN_VOCABULARY = 151_936


@pytest.mark.parametrize(
    ("changes", "asked", "step", "warning"),
    [
        ({}, None, 864, None),
        ({"logits_dtype": "float16"}, None, 1760, None),
        ({"gather_context_logits": False}, None, 8192, None),
        ({}, 512, 512, None),
        ({}, 4096, 4096, "4.6 GiB"),
        ({"paged_context": False}, None, 8192, "9.3 GiB"),
    ],
)
def test_a_steps_logits_are_bounded(tmp_path, caplog, changes, asked, step, warning):
    engine = TrtEngine.read(echo_engine(tmp_path, gather_context_logits=True))
    engine = replace(engine, vocab_size=QWEN_VOCABULARY, **changes)
    limits = Limits(
        max_input_tokens=8191, max_total_tokens=8192, max_batch_size=16, vocab_size=QWEN_VOCABULARY
    )
    config = executor_config(engine, limits, BackendOptions(max_batch_prefill_tokens=asked))
    assert (config["max_num_tokens"], config["max_input_tokens"]) == (step, 8191)
    assert warning in caplog.text if warning else "GiB" not in caplog.text


def test_what_the_executor_cannot_do_is_refused_by_name(tmp_path, start_server, machine):
    engine = echo_engine(tmp_path, gather_context_logits=True, max_seq_len=16384)
    server = start_server("--model-id", engine, env=machine)

    def ask(**body):
        return server.http.post("/v1/completions", json={"max_tokens": 1} | body)

    too_long = [1] * 10_923  # Rows of 49,152 floats pass 2 GiB here.
    answer = ask(prompt=too_long, echo=True, logprobs=0)
    assert answer.status_code == 400
    assert "`echo` needs a prompt of at most 10922 tokens" in answer.text
    assert ask(prompt=too_long).is_success

    answer = ask(prompt="a", temperature=1, typical_p=0.5, structured_outputs={"regex": "a+"})
    assert answer.status_code == 400
    assert "`typical_p` cannot be combined" in answer.text
