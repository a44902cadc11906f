"""Adapters as the library takes them. The conformance suite has their answers."""

import pytest
import torch

from backends.trtllm.stand_in.python.stand_in_model import unpack_lora
from tests.conformance.adapters import save_partial
from tests.embedded.adapters import linear_shapes, save_adapter
from tgi_trtllm._backends.trt_adapters import UniformAdapter
from tgi_trtllm._contract import Adapter
from tgi_trtllm._errors import UserError
from tgi_trtllm._model.files import read_json
from tgi_trtllm._model.model import Model
from tgi_trtllm._trt_engines.lora import LoraShapes


@pytest.mark.parametrize("bfloat16", [True, False])
def test_the_executors_rows_amount_to_the_adapter(tiny, tmp_path, bfloat16):
    folder, model = tiny
    expected = save_partial(tmp_path, model)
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


def test_a_request_whose_adapter_has_been_unloaded_fails_and_gives_up_its_turn(
    start, tiny, tmp_path
):
    backend = start(enable_lora=True, max_loras=1)
    save_partial(tmp_path / "adapter", tiny[1])
    for id in (1, 2):
        backend.load_adapter({"id": id, "name": f"a{id}", "path": str(tmp_path / "adapter")})
    backend.unload_adapter(1)
    assert "not loaded" in backend.generate([1, 2], adapter=1).error
    assert backend.generate([1, 2], adapter=2).end == "length"


def test_an_adapter_of_the_head_is_refused(start, tiny, tmp_path):
    save_adapter(tmp_path / "head", {"lm_head": tuple(tiny[1].lm_head.weight.shape)})
    with pytest.raises(UserError, match=r"lm_head\.lora_A"):
        start(enable_lora=True).load_adapter({"id": 1, "name": "a", "path": str(tmp_path / "head")})
