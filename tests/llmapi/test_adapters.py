"""Adapters, priorities and the host tier, on each release that has them."""

import pytest
import torch

from backends.trtllm.stand_in.python.stand_in_model import unpack_lora
from tests.embedded.adapters import linear_shapes, merged, save_adapter
from tgi_trtllm._backends.trt_adapters import UniformAdapter
from tgi_trtllm._contract import Adapter
from tgi_trtllm._errors import UserError
from tgi_trtllm._model.files import read_json
from tgi_trtllm._model.model import Model
from tgi_trtllm._trt_engines.lora import LoraShapes

PROMPT = list(range(0, 90, 2))


def some_modules(model, folder):
    """Two modules, one with an alpha of its own, which the library's reader would pass over."""
    shapes = {n: s for n, s in linear_shapes(model).items() if n.endswith(("v_proj", "gate_proj"))}
    factors = save_adapter(folder, shapes, rank=3, std=0.3, alpha_pattern={"gate_proj": 18})
    return {name: (b * (3 if "gate" in name else 1), a) for name, (b, a) in factors.items()}


def test_adapters_share_a_batch_and_take_turns(start, tiny, tmp_path):
    backend, model = start(enable_lora=True, max_loras=1), tiny[1]
    factors = {0: {}, 1: some_modules(model, tmp_path / "1")}
    factors |= {
        id: save_adapter(tmp_path / str(id), linear_shapes(model), seed=id) for id in (2, 3)
    }
    for id in (1, 2, 3):
        backend.load_adapter({"id": id, "name": f"a{id}", "path": str(tmp_path / str(id))})
    ids = [1, 2, 0, 3, 1]
    request = {"prompt": PROMPT, "max_new_tokens": 5, "logprobs": True}
    for id, answer in zip(
        ids, backend.submit(*(request | {"adapter": id} for id in ids)), strict=True
    ):
        drawn = backend.finished(answer).ids
        logits = merged(model, factors[id])(torch.tensor([PROMPT + drawn[:-1]])).logits[0, -5:]
        best = logits.log_softmax(-1).max(-1)
        assert drawn == best.indices.tolist()
        assert [token.logprob for token in answer.tokens] == pytest.approx(best.values, abs=1e-3)

    backend.unload_adapter(2)
    assert "not loaded" in backend.generate(PROMPT, adapter=2).error
    assert backend.generate(PROMPT, adapter=3).end == "length"
    save_adapter(tmp_path / "head", {"lm_head": tuple(model.lm_head.weight.shape)})
    with pytest.raises(UserError, match=r"lm_head\.lora_A"):
        backend.load_adapter({"id": 4, "name": "head", "path": str(tmp_path / "head")})


@pytest.mark.parametrize("bfloat16", [True, False])
def test_the_executors_rows_amount_to_the_adapter(tiny, tmp_path, bfloat16):
    folder, model = tiny
    expected = some_modules(model, tmp_path)
    checkpoint = Model("tiny", "checkpoint", folder, read_json(folder / "config.json"), folder, {})
    uniform = UniformAdapter.read(Adapter(1, "a", str(tmp_path)), LoraShapes.of(checkpoint, 1), 8)
    rows, weights = uniform.packed(bfloat16=bfloat16)
    rows = torch.tensor(rows, dtype=torch.int32).numpy().tobytes()
    found = unpack_lora(folder, rows, weights, bfloat16)
    assert found.keys() == linear_shapes(model).keys()
    for name, (a, b) in found.items():
        update = b.float() @ a.float()
        wanted = torch.matmul(*expected[name]) if name in expected else torch.zeros_like(update)
        assert (update - wanted).norm() <= wanted.norm() * (1e-2 if bfloat16 else 2e-3)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"config": {"architectures": ["MistralForCausalLM"]}}, "only to LlamaForCausalLM, Qwen2"),
        ({"release": "1.2.1", "config": {"architectures": ["Qwen2ForCausalLM"]}}, r"LM\. Use"),
        ({"speculate": 2}, "--speculate"),
        ({"file": "lora_config: {max_loras: 3}"}, "collides with --enable-lora"),
        ({"release": "1.2.0", "host_cache_gib": 1.0}, "prefix caching is off"),
    ],
)
def test_what_the_library_would_get_wrong_stops_the_start(start, options, words):
    with pytest.raises(UserError, match=words):
        start(enable_lora=True, **options)


def test_a_late_release_serves_by_priority_and_keeps_its_host_tier_apart(start):
    backend = start("1.3.0", max_batch_size=1, max_batch_total_tokens=256, host_cache_gib=2**-18)
    sizes = [
        backend.stats[name] for name in ("kv_tokens_total", "host_tokens_total", "kv_block_size")
    ]
    assert sizes == [256, 4096, 32]

    priorities = [-(2**63), 5, 0, -3, 0, 2**40]
    request = {"prompt": PROMPT, "max_new_tokens": 2}
    backend.set_fault("hang")
    answers = backend.submit(*(request | {"priority": priority} for priority in priorities))
    backend.wait(lambda: len(backend.calls("generate_async")) > len(priorities))
    backend.set_fault(None)
    for answer in answers:
        backend.finished(answer)
    order = dict.fromkeys(id for batch in backend.batches for id in batch)
    assert list(order) == [1, 4, 3, 5, 2, 6]
