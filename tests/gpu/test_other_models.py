"""transformers' modules around the GPU's attention kernels. The yardstick is how far bfloat16 moves
transformers itself from its float32 answer."""

import copy

import pytest
import torch

from tests.embedded.driving import (
    answer_all,
    burst,
    crowd,
    greedy_errors,
    load,
    random_prompt,
    reference_logits,
)
from tests.embedded.other_checkpoints import OTHERS, save_other
from tgi_trtllm._contract import Request
from tgi_trtllm._embedded.warm_up import warm_up

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "family", ["gemma2", "phi", "mixtral", "deepseek_v3", *OTHERS.keys() & {"olmoe"}]
)
def test_a_crowd_agrees_with_transformers(tmp_path, family):
    exact = save_other(tmp_path, family, initializer_range=0.08).cuda()
    rounded = copy.deepcopy(exact).bfloat16()
    engine = load(tmp_path, device="cuda", max_batch_total_tokens=768, max_batch_prefill_tokens=200)
    warm_up(engine)
    growing = [Request(200 + id, random_prompt(9, id), 120) for id in range(8)]
    requests = [*growing, *crowd(12, longest=200), Request(100, random_prompt(500), 8), *burst()]
    answers = answer_all(engine, requests)
    assert engine.stats.preemptions > 0
    assert any(answered.prefill.cached_tokens for answered in answers)

    ours, theirs = [], []
    for request, answered in zip(requests, answers, strict=True):
        assert len(answered.tokens) == request.max_new_tokens
        ours.append(greedy_errors(exact, request.prompt, answered)[0])
        tokens, first = [*request.prompt, *answered.ids], len(request.prompt) - 1
        wide, narrow = (reference_logits(m, tokens).log_softmax(-1) for m in (exact, rounded))
        theirs.append(
            (wide - narrow)[first:-1].gather(1, torch.tensor(answered.ids)[:, None]).abs()
        )
    assert torch.cat(ours).mean() < 2 * torch.cat(theirs).mean()
