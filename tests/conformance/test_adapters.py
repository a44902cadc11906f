"""LoRA adapters give the answers of the model that each amounts to."""

from functools import partial

import pytest

from tests.conformance.client import at_once
from tests.conformance.setups import Crowded, with_setups
from tests.embedded.adapters import linear_shapes, save_adapter

pytestmark = with_setups(Crowded)

LOG = "Log of the night ferry. " + " ".join(f"Bell {n} rang." for n in range(12)) + " Bell"


@pytest.fixture
def check(backend, oracle):
    """Holds an answer against the model with this adapter, or with none."""

    def check(answer, name, prompt=LOG):
        adapted = oracle.adapted(backend.setup.adapters[name]) if name else oracle
        adapted.assert_greedy(prompt, answer.ids)
        adapted.assert_logprobs(prompt, answer.ids, answer.logprobs)

    return check


def test_more_adapters_than_there_is_room_for_share_the_batch_in_turns(backend, check):
    names = [*backend.setup.adapters, None, "a"]
    answers = at_once(*(partial(backend.generate, LOG, 12, adapter_id=name) for name in names))
    for name, answer in zip(names, answers, strict=True):
        check(answer, name)
        with pytest.raises(AssertionError):
            check(answer, "e" if name == "a" else "a")


def test_a_cached_prefix_belongs_to_one_adapter(backend):
    def reuses(name):
        return backend.cached_tokens(f"Second {LOG}", adapter_id=name) > 0

    names = ["a", "b", None]
    assert [reuses(name) for name in names] == [False, False, False]
    assert [reuses(name) for name in names] == [True, True, True]


def test_an_adapter_is_loaded_replaced_and_unloaded_at_run_time(backend, check):
    for source in ("c", "d"):
        path = str(backend.setup.scratch / source)
        body = {"lora_name": "new", "lora_path": path, "load_inplace": source == "d"}
        backend.http.post("/v1/load_lora_adapter", json=body).raise_for_status()
        check(backend.generate(LOG, 4, adapter_id="new"), source)

    backend.http.post("/v1/unload_lora_adapter", json={"lora_name": "new"}).raise_for_status()
    response = backend.http.post("/v1/completions", json={"model": "new", "prompt": LOG})
    assert response.status_code == 404
    check(backend.generate(LOG, 4, adapter_id="d"), "d")


def test_an_adapter_that_cannot_be_applied_is_refused_by_name(backend, oracle, tmp_path):
    shapes = linear_shapes(oracle.model)
    save_adapter(tmp_path / "dora", shapes, use_dora=True)
    save_adapter(tmp_path / "deep", {"model.layers.999.mlp.up_proj": (8, 8)})
    save_adapter(tmp_path / "wide", shapes, rank=9)
    for name, cause in (("dora", "use_dora"), ("deep", "layers.999"), ("wide", "lora-rank")):
        body = {"lora_name": name, "lora_path": str(tmp_path / name)}
        response = backend.http.post("/v1/load_lora_adapter", json=body)
        assert response.status_code == 500 and cause in response.text, response.text
