"""Our kernels take the place of transformers' modules only where they compute the same."""

import logging
from importlib.metadata import version

import pytest
import torch
from torch.nn import Linear, Module, Parameter, functional

from tests.embedded.driving import LIKE_A_GPU, answer_all, assert_greedy, crowd, load, random_prompt
from tests.embedded.other_checkpoints import GROUPED_EXPERTS, save_other
from tgi_trtllm._contract import Request
from tgi_trtllm._embedded.models.transformers import equivalence

DENSE = {"linears": 13, "MLPs": 3}
FUSED = {
    "olmo2": ({}, DENSE | {"norms": 13}),
    "gemma2": ({}, DENSE | {"norms": 13}),
    "phi3": ({}, DENSE | {"linears": 7, "norms": 7}),
    # Its norms subtract the mean, and its RoPE pairs neighbours.
    "cohere": ({}, DENSE),
    # We have no GLU of a ReLU.
    "llama": ({"hidden_act": "relu"}, {"linears": 22, "norms": 7}),
}
# transformers 4 has no experts interface.
if not version("transformers").startswith("4."):
    EXPERTS = DENSE | {"norms": 7, "expert layers": 2}
    FUSED["glm4_moe"] = GROUPED_EXPERTS, EXPERTS | {"routers": 2}
    # Its router adds a bias to a softmax.
    FUSED["ernie4_5_moe"] = {"moe_num_experts": 6, "moe_k": 2, "moe_intermediate_size": 32}, EXPERTS


@pytest.mark.parametrize("family", FUSED)
def test_modules_are_replaced_and_answers_stay(tmp_path, family):
    settings, replaced = FUSED[family]
    reference = save_other(tmp_path, family, varied=True, **settings)
    engine, requests = load(tmp_path, LIKE_A_GPU), crowd(3, longest=30)
    assert engine.worker.model.fused == replaced
    for request, answered in zip(requests, answer_all(engine, requests), strict=True):
        assert_greedy(reference, request, answered)


def test_a_model_that_fails_on_our_kernels_keeps_its_own(tmp_path, monkeypatch, caplog):
    reference = save_other(tmp_path, "cohere")
    monkeypatch.setattr(equivalence, "is_plain_rope", lambda *_: True)
    with caplog.at_level(logging.WARNING):
        engine, request = load(tmp_path), Request(1, random_prompt(20), 3)
    assert "keeps transformers' slower kernels" in caplog.text
    assert_greedy(reference, request, answer_all(engine, [request])[0])


class Norm(Module):
    def __init__(self, normalize):
        super().__init__()
        self.weight, self.eps, self.normalize = Parameter(torch.ones(64)), 1e-6, normalize

    def forward(self, x):
        return self.normalize(x) * self.weight


@pytest.mark.parametrize(
    ("normalize", "is_ours"),
    [
        (lambda x: functional.rms_norm(x, [64], eps=1e-6), True),
        (lambda x: functional.rms_norm(x, [64], eps=1e-5), False),
        (lambda x: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6), False),
        (lambda x: functional.layer_norm(x, [64], eps=1e-6), False),
        (
            lambda x: functional.rms_norm(x.unflatten(-1, (2, 32)), [32], eps=1e-6).flatten(-2),
            False,
        ),
    ],
)
def test_a_norm_is_known_by_its_results(normalize, is_ours):
    assert (equivalence.as_norm(Norm(normalize)) is not None) == is_ours


class Mlp(Module):
    def __init__(self, activate):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (Linear(8, 8, bias=False) for _ in range(3))
        self.activate = activate

    def forward(self, x):
        return self.down_proj(self.activate(self.gate_proj(x)) * self.up_proj(x))


@pytest.mark.parametrize(
    ("activate", "glu"),
    [
        (functional.silu, "swiglu"),
        (lambda x: functional.gelu(x, approximate="tanh"), "geglu"),
        (functional.gelu, None),
        (lambda x: functional.silu(x.clamp(max=1000)), None),
    ],
)
def test_an_mlp_is_known_by_its_results(activate, glu):
    assert equivalence.mlp_glu(Mlp(activate), ("gate_proj", "up_proj")) == glu
