"""A tensor that could change answers is read or refused. Others are ignored."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.embedded.checkpoints import VARIANTS, edit_config, save_random
from tests.embedded.driving import answer_all, assert_greedy, load, random_prompt
from tgi_trtllm._contract import Request
from tgi_trtllm._errors import UserError

REQUEST = Request(1, random_prompt(12), 2)
LAYER = "model.layers.1"


def add(folder, tensors):
    saved = {name: one.clone() for name, one in load_file(folder / "model.safetensors").items()}
    save_file(saved | tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("variant", "name"),
    [
        ("llama", f"{LAYER}.self_attn.q_norm.weight"),
        ("llama", f"{LAYER}.self_attn.o_proj.bias"),
        ("llama", f"{LAYER}.mlp.up_proj.weight_scale"),
        ("llama", f"{LAYER}.mlp.up_proj.lora_A.weight"),
        ("llama", "lm_head.bias"),
        ("mixtral", f"{LAYER}.block_sparse_moe.experts.4.w1.weight"),
    ],
)
def test_one_that_nothing_reads_is_refused(tmp_path, variant, name):
    save_random(tmp_path, variant)
    add(tmp_path, {name: torch.ones(96)})
    with pytest.raises(UserError, match=f"does not call for .{name}."):
        load(tmp_path)


def test_layers_beyond_the_config_are_refused(tmp_path):
    save_random(tmp_path, "llama")
    edit_config(tmp_path, num_hidden_layers=2)
    with pytest.raises(UserError, match=r"model\.layers\.2\..* and 8 more"):
        load(tmp_path)


def test_what_published_checkpoints_carry_besides(tmp_path):
    reference = save_random(tmp_path, "llama")
    names = [
        f"{LAYER}.self_attn.rotary_emb.inv_freq",
        f"{LAYER}.self_attn.k_scale",
        f"{LAYER}.mlp.up_proj.input_scale",
        "model.layers.3.eh_proj.weight",
        "model.layers.3.mlp.up_proj.weight",
        "model.visual.merger.weight",
        "v_head.summary.weight",
    ]
    add(tmp_path, {name: torch.ones(8) for name in names})
    add(tmp_path, {f"{LAYER}.self_attn.o_proj.bias": torch.zeros(96)})
    assert_greedy(reference, REQUEST, answer_all(load(tmp_path), [REQUEST])[0])


if "gemma4-e" in VARIANTS:

    def test_layers_that_share_a_cache_may_keep_their_projections(tmp_path):
        reference = save_random(tmp_path, "gemma4-e")
        names = (f"model.layers.4.self_attn.{one}.weight" for one in ("k_proj", "v_proj", "k_norm"))
        add(tmp_path, {name: torch.ones(8) for name in names})
        assert_greedy(reference, REQUEST, answer_all(load(tmp_path), [REQUEST])[0])
