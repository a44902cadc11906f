"""Sampling, a step's inputs and n-gram drafting must give exactly their references' tokens."""

import pytest
import torch

from tests.gpu.compare import INTERPRETED, needs_kernels, sizes
from tgi_trtllm._embedded.kernels.batch import KvCache
from tgi_trtllm._embedded.kernels.ngram import draft_ngrams
from tgi_trtllm._embedded.kernels.prepare_inputs import prepare_inputs
from tgi_trtllm._embedded.kernels.prepare_inputs.reference import Tables
from tgi_trtllm._embedded.kernels.sample import sample
from tgi_trtllm._embedded.kernels.sample.reference import SamplerInput

pytestmark = needs_kernels

OPTIONS = [
    (0, 0, 1, 0),
    (1, 0, 1, 0),
    (0.7, 0, 0.9, 0),
    (2, 0, 0.05, 0),
    (3, 1, 1, 0),
    (3, 20, 1, 0),
    (1.5, 50, 0.6, 0),
    (4, 2**24, 1, 0),
    (3, 0, 1, 0.3),
    (3, 0, 1, 1),
    (2, 40, 0.8, 0.2),
    (1e-6, 0, 0.5, 0),
    (1e6, 5, 1, 0),
]


def sampler_input(bench, rows):
    options = torch.tensor([OPTIONS[row % len(OPTIONS)] for row in range(rows)])
    seeds = torch.randint(-(2**63), 2**63 - 1, (rows,))
    return SamplerInput(
        *(x.to(bench.device) for x in (options, seeds, torch.randint(10**5, (rows,))))
    )


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("vocab_size", sizes([333], [50_257, 128_256]))
def test_sample(bench, vocab_size, wide):
    rows = len(OPTIONS) * (2 if INTERPRETED else 10)
    logits, how = bench.random(rows, vocab_size, scale=3), sampler_input(bench, rows)
    if wide:
        logits = logits.float() + torch.rand_like(logits, dtype=torch.float32) / 100
        logits[torch.rand_like(logits) < 0.9] = -torch.inf
    actual, expected = sample(bench.gpu, logits, how), sample(None, logits, how)
    assert actual.tokens.tolist() == expected.tokens.tolist()
    torch.testing.assert_close(actual.logprobs, expected.logprobs, atol=1e-4, rtol=0)
    chosen = logits.gather(1, actual.tokens[:, None])[:, 0].float()
    assert torch.equal(actual.logprobs, chosen - actual.normalizers)


def test_greedy_takes_the_first_of_equal_logits_in_any_pass(bench):
    logits = bench.random(3, 20_011).clamp_(max=3)
    logits[0, [17_000, 9000, 8199]] = logits[1, -1] = logits[2, [16_390, 16_384]] = 5
    logits[2, :16_384] = -torch.inf
    how = sampler_input(bench, 3)
    sampled = sample(bench.gpu, logits, how._replace(options=0 * how.options))
    assert sampled.tokens.tolist() == [8199, 20_010, 16_384]
    torch.testing.assert_close(sampled.normalizers, logits.float().logsumexp(1), atol=1e-4, rtol=0)


def test_prepare_inputs(bench):
    def tables():
        torch.manual_seed(1)
        block_tables = torch.randint(999, (2, 140, 4), dtype=torch.int32, device=bench.device)
        cache = KvCache.__new__(KvCache)
        cache.block_tables = block_tables
        return Tables(ids(50, 140), ids(99, 140, 3), ids(99, 140, 61).int(), cache)

    def ids(limit, *shape):
        return torch.randint(limit, shape, device=bench.device)

    count = 131
    decodes = ids(2, count).bool()
    given, offsets = ids(99, count).masked_fill(decodes, -1), ids(3, count) + 58 * ~decodes
    step = given, torch.randperm(140, device=bench.device)[:count], offsets
    ours, theirs = tables(), tables()
    actual, expected = prepare_inputs(bench.gpu, *step, ours), prepare_inputs(None, *step, theirs)
    torch.testing.assert_close((*actual, ours.history), (*expected, theirs.history), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_broken_row_ends_with_a_valid_token_and_says_so(bench, value):
    logits = bench.random(len(OPTIONS), 333)
    logits[:, ::3] = value
    sampled = sample(bench.gpu, logits, sampler_input(bench, len(logits)))
    assert ((sampled.tokens >= 0) & (sampled.tokens < 333)).all()
    assert not sampled.logprobs.isfinite().any()


@pytest.mark.parametrize("drafts", [1, 3])
def test_ngram_drafts(bench, drafts):
    lengths = [0, 1, 2, 5, 40, 1100]
    history = torch.randint(5, (len(lengths), 1101), dtype=torch.int32)
    slots, last_position = torch.randperm(len(lengths)), torch.tensor(lengths)
    inputs = [tensor.to(bench.device) for tensor in (history, slots, last_position)]
    actual = torch.randint(5, (len(lengths), 1 + drafts), device=bench.device)
    expected = actual.clone()
    draft_ngrams(bench.gpu, *inputs, actual)
    draft_ngrams(None, *inputs, expected)
    assert actual.tolist() == expected.tolist()
