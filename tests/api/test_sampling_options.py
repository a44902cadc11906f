"""Python's copies of the sampling options match the router's one declaration."""

from dataclasses import fields

import pytest

from tgi_trtllm import SamplingParams
from tgi_trtllm._contract import Sampling

OPTIONS = {field.name for field in fields(Sampling)}
OPTIONS |= {"logit_bias", "min_tokens", "stop_token_ids", "ignore_eos", "cache_salt"}
OPTIONS |= {"allowed_token_ids", "bad_words", "thinking_token_budget", "include_reasoning"}
OPTIONS |= {"adapter_id", "priority"}
REQUESTS = [
    "Parameters",
    "ChatRequest",
    "CompletionRequest",
    "ResponsesRequest",
    "MessagesRequest",
    "TritonRequest",
]


def test_the_apis_share_exactly_the_options_that_backends_get(scripted):
    schemas = scripted.http.get("/api-doc/openapi.json").json()["components"]["schemas"]
    shared = set.intersection(*(set(schemas[name]["properties"]) for name in REQUESTS))
    assert shared == OPTIONS


@pytest.mark.parametrize("name", sorted(OPTIONS))
def test_sampling_params_has_every_option_and_leaves_it_unset(name):
    assert getattr(SamplingParams(), name) in (None, False)
