"""Whatever release 0.1.0 accepted is still accepted. Additions are free."""

import pytest

from tests.release import surface
from tests.release.stored import released
from tgi_trtllm import SamplingParams, UserError
from tgi_trtllm.ray_data import ProcessorConfig

PYTHON = released("python.json")
COMMANDS = released("commands.json")
ENGINE_OPTIONS = {
    "revision": "main",
    "tokenizer_name": "team/other",
    "tokenizer_config_path": "tokenizer_config.json",
    "chat_template": "{{ messages }}",
    "trust_remote_code": True,
    "random_weights": True,
    "backend": "auto",
    "device": "cpu",
    "dtype": "bf16",
    "quantize": "fp8",
    "kv_cache_dtype": "fp8_e4m3fn",
    "num_shard": 2,
    "speculate": 3,
    "draft_model_id": "team/draft",
    "prefix_caching": False,
    "cuda_graphs": False,
    "llmapi_options": "options.yaml",
    "synthetic_step_seconds": 0.5,
    "max_input_tokens": 10,
    "max_total_tokens": 20,
    "max_batch_size": 4,
    "max_batch_prefill_tokens": 64,
    "max_batch_total_tokens": 640,
    "cuda_memory_fraction": 0.5,
}


@pytest.fixture(scope="module")
def objects():
    return surface.python_objects()


@pytest.mark.parametrize("name", PYTHON)
def test_python_names_and_signatures(objects, name):
    then, now = PYTHON[name], surface.describe(objects[name])
    for fact in ("value", "coroutine", "frozen"):
        assert now.get(fact) == then.get(fact) or fact not in then
    for fact in ("fields", "bases"):
        assert set(now.get(fact, ())) >= set(then.get(fact, ()))
    if "positional" not in then:
        return
    assert now["positional"][: len(then["positional"])] == then["positional"]
    for parameter, default in then["defaults"].items():
        assert default in (now["defaults"][parameter], surface.REQUIRED), parameter
    for parameter, default in now["defaults"].items():
        assert default != surface.REQUIRED or parameter in then["defaults"], parameter
    keywords = {*now["defaults"], *now.get("options", ())}
    assert keywords >= set(then.get("options", ()))
    assert not then.get("any_keyword") or now.get("any_keyword") or keywords >= set(ENGINE_OPTIONS)


def test_every_keyword_of_llm_takes_a_value():
    """A `ProcessorConfig` checks them as `LLM` does, and loads nothing."""
    assert list(ENGINE_OPTIONS) == PYTHON["tgi_trtllm.LLM"]["options"]
    ProcessorConfig(model_source="team/model", engine_kwargs=ENGINE_OPTIONS)
    with pytest.raises(UserError, match="max_batch_sise"):
        ProcessorConfig(model_source="team/model", engine_kwargs={"max_batch_sise": 1})


def test_sampling_params_can_be_keys():
    assert len({SamplingParams(seed=1), SamplingParams(seed=1), SamplingParams(seed=2)}) == 2


@pytest.mark.parametrize("command", COMMANDS)
def test_flags_and_variables(command):
    then, now = COMMANDS[command], surface.commands()[command]
    assert set(now) >= set(then)
    for flag, facts in then.items():
        assert now[flag]["takes_value"] == facts["takes_value"], flag
        # Their order decides which one wins.
        kept = [name for name in now[flag]["variables"] if name in facts["variables"]]
        assert kept == facts["variables"], flag
        aliases = {other for other in now if now[other] is now[flag]}
        assert not now[flag]["required"] or any(then[a]["required"] for a in aliases & set(then))
    assert all(flag in then for flag in now if now[flag]["required"] and flag[1] == "-")


@pytest.mark.parametrize(("route", "then"), released("routes.json").items())
def test_routes_and_their_answers(synthetic_server, route, then):
    now = surface.answer(synthetic_server, route)
    assert (now["status"], now["type"]) == (200, then["type"])
    assert set(now["headers"]) >= set(then["headers"])
    assert set(now["fields"]) >= set(then["fields"])


def test_request_fields(synthetic_server):
    now = surface.request_fields(synthetic_server)
    for path, names in released("requests.json").items():
        assert set(now[path]) >= set(names), path


def test_metrics(synthetic_server):
    assert surface.metrics(synthetic_server).items() >= released("metrics.json").items()
