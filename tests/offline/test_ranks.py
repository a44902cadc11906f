"""`LLM`, `batch` and `capture` with two ranks of the embedded engine."""

import psutil
import pytest

from tests.capture.target import Target, id_rows
from tests.embedded.driving import reference_logits
from tests.offline.jobs import read_jsonl, write_jsonl
from tests.support.server import run_cli
from tgi_trtllm import LLM, SamplingParams

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return Target(tmp_path_factory.mktemp("ranks"))


@pytest.fixture(autouse=True)
def followers():
    """Lists those that run. None may outlive a test."""
    before = set(psutil.Process().children())

    def running():
        return set(psutil.Process().children()) - before

    yield running
    assert not running()


def greedy(target, prompt, count):
    tokens = list(prompt.encode())
    for _ in range(count):
        tokens.append(int(reference_logits(target.model, tokens)[-1].argmax()))
    return tokens[-count:]


def test_llm(target, followers):
    sampling = SamplingParams(max_tokens=5, temperature=0, ignore_eos=True)
    with LLM(target.folder, device="cpu", num_shard=2) as llm:
        assert len(followers()) == 1
        [result] = llm.generate(["ranks"], sampling)
    assert list(result.token_ids) == greedy(target, "ranks", 5)


def test_batch(target, tmp_path):
    sampling = {"max_tokens": 5, "temperature": 0, "ignore_eos": True}
    rows = [{"prompt": prompt, "sampling_params": sampling} for prompt in ("one", "and two")]
    files = "-i", write_jsonl(tmp_path / "in.jsonl", rows), "-o", tmp_path / "out.jsonl"
    result = run_cli("batch", "--model-id", target.folder, "--device", "cpu", "-tp", 2, *files)
    assert result.returncode == 0, result.stderr
    for row in read_jsonl(tmp_path / "out.jsonl"):
        assert row["generated_text"] == target.tokenizer.decode(greedy(target, row["prompt"], 5))


def test_capture(target, tmp_path):
    result = target.capture(id_rows(3), tmp_path, num_shard=2)
    target.assert_samples(result, id_rows(3), "speculators", tmp_path)
