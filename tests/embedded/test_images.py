"""Images on small random checkpoints, against transformers in float32."""

import copy
import logging
import re
from typing import Any, NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.embedded.adapters import linear_shapes, merged, save_adapter
from tests.embedded.checkpoints import edit_config
from tests.embedded.driving import LIKE_A_GPU, Answer, answer_all, assert_greedy, load
from tests.embedded.vision import (
    IMAGE,
    MODELS,
    WithImages,
    again,
    image_crowd,
    picture,
    request_of,
    save_vision_model,
)
from tgi_trtllm._contract import Adapter
from tgi_trtllm._embedded.kernels.operands import FP8
from tgi_trtllm._embedded.models.vision.tower import Tower
from tgi_trtllm._errors import UserError

TOLERANCE = 5e-4
PADDED = LIKE_A_GPU | {"graph_sizes": (*LIKE_A_GPU["graph_sizes"], 48, 256)}
"""With sizes that have a graph for causal images, and the least that has one for any."""
SMALL_STEPS = {"max_batch_prefill_tokens": 48, "max_batch_size": 8}


class Saved(NamedTuple):
    folder: Any
    model: Any

    def check(self, engine, *requests, **how):
        answers = answer_all(engine, requests, **how)
        for request, answer in zip(requests, answers, strict=True):
            assert not answer.error
            assert_greedy(WithImages(self.model, request), request, answer, TOLERANCE)
        return answers


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    made = {}

    def of(name):
        if name not in made:
            folder = tmp_path_factory.mktemp("vision")
            made[name] = Saved(folder, save_vision_model(folder, name))
        return made[name]

    return of


@pytest.fixture
def tower_runs(monkeypatch):
    runs, encode = [], Tower.encode
    monkeypatch.setattr(Tower, "encode", lambda *call: runs.append(call) or encode(*call))
    return runs


def known(*names):
    return [name for name in names if name in MODELS]


@pytest.mark.parametrize("name", MODELS)
def test_several_images_across_chunks_and_on_a_reused_prefix(saved, name, tower_runs):
    one = saved(name)
    first, second = picture(one.model, 1), picture(one.model, 2, (6, 4))
    engine, turn = load(one.folder, **SMALL_STEPS), (21, first, 9, second, 40)
    one.check(engine, request := request_of(*turn))
    assert len(tower_runs) == 2, "an image's later chunks ran the tower again"

    engine.worker.images._results.clear()
    (answer,) = one.check(engine, request_of(*turn, 11, picture(one.model, 3, (2, 3)), 2))
    assert answer.prefill.cached_tokens > request.images[-1].end
    assert len(tower_runs) == 3, "earlier images did not come from the prefix cache"


@pytest.mark.parametrize("name", MODELS)
def test_other_ranks_get_the_leaders_embeddings_even_after_a_failure(two_ranks, saved, name):
    one = saved(name)
    tokens, inputs = first = picture(one.model, 1)
    broken = inputs | {"pixel_values": inputs["pixel_values"][..., :-5]}
    with two_ranks(one.folder, **SMALL_STEPS) as engine:
        (failed,) = answer_all(engine, [request_of((tokens, broken))])
        one.check(engine, request_of(21, first, 9, picture(one.model, 2, (6, 4)), 5), request_of(9))
    assert "the vision tower failed" in failed.error


@pytest.mark.parametrize("name", known("idefics3", "gemma3", "qwen3.5"))
def test_two_images_of_one_size_share_only_the_text_before_them(saved, name):
    one = saved(name)
    engine = load(one.folder)
    requests = [request_of(40, picture(one.model, seed), 50) for seed in range(3)]
    assert requests[0].prompt == requests[1].prompt
    answers = [one.check(engine, request)[0] for request in requests]
    assert [answer.prefill.cached_tokens for answer in answers][::2] == [0, 32]


def test_cache_namespaces_share_no_result_of_the_tower(saved, tower_runs):
    one = saved("qwen3-vl")
    engine, image = load(one.folder), picture(one.model, 1)
    for text, namespace, runs in (3, 1, 1), (4, 1, 1), (3, 2, 2):
        one.check(engine, request_of(text, image, cache_namespace=namespace))
        assert len(tower_runs) == runs


@pytest.mark.parametrize(("name", "hit"), [("qwen3-vl", 48), ("gemma3", 16)])
def test_a_hit_ends_inside_an_image_only_if_that_is_causal(saved, name, hit):
    one = saved(name)
    engine, image = load(one.folder), picture(one.model, 1)
    one.check(engine, request_of(20, image, 30))
    (answer,) = one.check(engine, request_of(20, image, 1))
    assert answer.prefill.cached_tokens == hit


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("gemma3", "qwen3.5") else pytest.mark.slow)
        for name in MODELS
    ],
)
@pytest.mark.parametrize("settings", [LIKE_A_GPU, PADDED], ids=["unpadded", "padded"])
def test_a_crowd_that_speculates_and_is_preempted(saved, name, settings):
    one = saved(name)
    options = SMALL_STEPS | {"max_batch_total_tokens": 240, "speculate": 2}
    engine = load(one.folder, settings, **options)
    engine._scheduler._horizon = 1  # So that it admits more than will fit.
    one.check(engine, *image_crowd(one.model), arrivals_per_step=2)
    assert engine.stats.preemptions


@pytest.mark.parametrize("name", known("gemma3", "qwen3.5"))
def test_images_come_back_from_the_host_tier(saved, name, tower_runs):
    one = saved(name)
    engine = load(one.folder, max_batch_total_tokens=160, max_batch_size=1, host_cache_gib=0.01)
    requests = [request_of(10, picture(one.model, seed), 90) for seed in range(3)]
    for request in requests:
        one.check(engine, request)
    engine.worker.images._results.clear()
    (answer,) = one.check(engine, again(requests[0]))
    assert engine.stats.host_tokens_restored and answer.prefill.cached_tokens >= 128
    assert len(tower_runs) == 3


def test_short_prompts_do_not_starve_an_image_that_cannot_be_cut(saved):
    one = saved("gemma3")
    engine, request = load(one.folder, **SMALL_STEPS), request_of(4, picture(one.model, 1), 200)
    engine.add(request)
    answer = Answer()
    for _ in range(30):
        engine.add(request_of(20, new_tokens=1, reuse_prefix=False))
        for update in engine.step().as_updates():
            if update.id == request.id:
                answer.take(update)
    assert_greedy(WithImages(one.model, request), request, answer, TOLERANCE)


@pytest.mark.parametrize("cancels", [False, True])
@pytest.mark.parametrize("name", known("qwen3-vl", "qwen3.5"))
def test_streams_go_on_between_the_towers_blocks_of_a_large_image(saved, name, cancels):
    one = saved(name)
    engine, blocks = load(one.folder, LIKE_A_GPU, **SMALL_STEPS), []
    for block in engine.worker.images.tower.visual.blocks:
        block.register_forward_hook(lambda *_: blocks.append(1))
    stream = request_of(5, new_tokens=40)
    first, second = (
        request_of(3, picture(one.model, seed, (9, 10)), 2, picture(one.model, 9, (10, 9)), 4)
        for seed in (1, 2)
    )
    answers, blocks_of_steps = {request.id: Answer() for request in (stream, first, second)}, []
    for request in (stream, first, second):
        engine.add(request)
    while engine.busy:
        for update in engine.step().as_updates():
            answers[update.id].take(update)
        blocks_of_steps.append(len(blocks))
        if cancels and blocks:
            engine.cancel(first.id)
        blocks.clear()
    assert max(blocks_of_steps) == 1
    assert sum(blocks_of_steps) == (7 if cancels else 9), "three blocks for each image"
    for request in (stream, second, *[first] * (not cancels)):
        assert_greedy(WithImages(one.model, request), request, answers[request.id], TOLERANCE)


def test_memory_is_planned_for_the_largest_image_that_the_processor_makes(saved, tmp_path):
    def largest(**options):
        return load(tmp_path, **options).worker.images.tower.largest_tokens

    copy_of(saved("qwen3-vl"), tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"size": {"longest_edge": 6400}}')
    assert (largest(), largest(mm_processor_kwargs='{"max_pixels": 640}')) == (100, 10)


def test_the_kept_results_of_the_tower_are_bounded(saved):
    one = saved("gemma3")
    engine = load(one.folder, **SMALL_STEPS)
    answer_all(engine, [request_of(picture(one.model, seed), new_tokens=1) for seed in range(6)])
    assert len(engine.worker.images._results) == (36 + 2 * 48) // 36


@pytest.mark.parametrize("settings", [None, PADDED])
def test_a_failure_of_the_tower_ends_one_request_and_spoils_no_prefix(saved, monkeypatch, settings):
    one = saved("qwen3-vl")
    engine, image = load(one.folder, settings), picture(one.model, 1)
    unlucky, others = request_of(5, image, 40), [request_of(30), request_of(picture(one.model, 2))]
    encode = Tower.encode

    def run_out_of_memory(tower, inputs):
        if inputs is image[1]:
            raise torch.OutOfMemoryError
        return encode(tower, inputs)

    with monkeypatch.context() as patch:
        patch.setattr(Tower, "encode", run_out_of_memory)
        *failed, text, other = answer_all(engine, [unlucky, again(unlucky), *others])
    for answer in failed:
        assert (answer.end, answer.tokens) == ("failed", []) and "too little memory" in answer.error
    for request, answer in zip(others, (text, other), strict=True):
        assert_greedy(WithImages(one.model, request), request, answer, TOLERANCE)
    one.check(engine, again(unlucky))


@pytest.mark.parametrize("name", ["idefics3", "qwen3-vl", "gemma3"])
def test_placeholders_that_do_not_match_fail_only_their_request(saved, name):
    one = saved(name)
    engine, (tokens, inputs) = load(one.folder), picture(one.model, 1)
    good = request_of(20, (tokens, inputs), 20)
    broken = inputs | {"pixel_values": inputs["pixel_values"][..., :-5]}
    bad = {
        "placeholders for an image of": request_of(20, (tokens[:-1], inputs), 20),
        "1 image placeholders that belong to no image": request_of((tokens, inputs), [IMAGE]),
        "no placeholders for image 1": again(good, prompt=good.prompt[:20]),
        "the vision tower failed": request_of((tokens, broken)),
    }
    *answers, last = answer_all(engine, [*bad.values(), good])
    for error, answer in zip(bad, answers, strict=True):
        assert answer.end == "failed" and error in answer.error
    assert_greedy(WithImages(one.model, good), good, last, TOLERANCE)


def test_an_image_that_cannot_be_cut_must_fit_a_step(saved):
    one = saved("gemma3")
    engine = load(one.folder, max_batch_prefill_tokens=32)
    (answer,) = answer_all(engine, [request_of(picture(one.model, 1))])
    assert "36 tokens in one step; raise --max-batch-prefill-tokens" in answer.error


def copy_of(one, folder, change=lambda tensors: tensors):
    (folder / "config.json").write_bytes((one.folder / "config.json").read_bytes())
    save_file(change(load_file(one.folder / "model.safetensors")), folder / "model.safetensors")
    return one._replace(folder=folder)


@pytest.mark.parametrize("how", ["flag", "no tensors", "no config"])
def test_text_is_served_without_the_tower(saved, tmp_path, caplog, how):
    def drop(tensors):
        return {key: one for key, one in tensors.items() if "visual" not in key or how == "flag"}

    one = copy_of(saved("qwen3-vl"), tmp_path, drop)
    edit_config(tmp_path, drop=["vision_config"] * (how == "no config"))
    with caplog.at_level(logging.WARNING):
        engine = load(tmp_path, language_model_only=how == "flag")
    assert ("no tensor model.visual." in caplog.text) == (how == "no tensors")
    assert engine.worker.capacity.images is None
    one.check(engine, request_of(30))
    (answer,) = answer_all(engine, [request_of(picture(one.model, 1))])
    assert (answer.end, answer.error) == ("failed", "this model is served without images")


@pytest.mark.parametrize("name", known("idefics3", "gemma3", "qwen3-vl", "qwen3.5"))
def test_an_adapter_of_the_decoder_applies_and_one_of_the_tower_is_refused(saved, tmp_path, name):
    one = saved(name)
    shapes = linear_shapes(one.model)
    decoder = {key: shapes[key] for key in shapes if re.search("(language|text)_model", key)}
    adapted = one._replace(model=merged(one.model, save_adapter(tmp_path / "decoder", decoder)))
    save_adapter(tmp_path / "all", shapes)
    engine = load(one.folder, PADDED, enable_lora=True, max_loras=1, **SMALL_STEPS)
    engine.load_adapter(Adapter(1, "decoder", str(tmp_path / "decoder")))
    with pytest.raises(UserError, match="which no layer here would apply"):
        engine.load_adapter(Adapter(2, "all", str(tmp_path / "all")))
    one.check(engine, request := request_of(21, picture(one.model, 1), 20))
    adapted.check(engine, again(request, adapter=1))


def test_a_quantized_tower_is_widened(saved, tmp_path):
    rounded = copy.deepcopy(saved("qwen3-vl").model)

    def quantize(tensors):
        for key in linear_shapes(rounded):
            weight = rounded.get_submodule(key).weight
            scales = weight.abs().amax(dim=1, keepdim=True) / 448
            values = (weight / scales).to(FP8)
            tensors |= {f"{key}.weight": values, f"{key}.weight_scale": scales}
            weight.copy_(values.float() * scales)
        return tensors

    one = copy_of(saved("qwen3-vl")._replace(model=rounded), tmp_path, quantize)
    edit_config(tmp_path, quantization_config={"quant_method": "fp8"})
    one.check(load(tmp_path), request_of(9, picture(one.model, 1), 3))


@pytest.mark.parametrize("inputs_first", [True, False])
def test_qwen3_vls_experts_in_either_orientation(saved, tmp_path, inputs_first):
    """They are published with their inputs first, and transformers 5 keeps them the other way."""

    def orient(tensors):
        for key, one in tensors.items():
            if (
                ".experts." in key
                and (one.shape[1 if "gate_up" in key else 2] == 96) != inputs_first
            ):
                tensors[key] = one.mT.contiguous()
        return tensors

    one = copy_of(saved("qwen3-vl-moe"), tmp_path, orient)
    one.check(load(tmp_path), request_of(9, picture(one.model, 1), 3))


@pytest.mark.parametrize("prefix", ["vision_tower.vision_model.", "model.vision_tower."])
def test_gemma_3s_tower_under_its_published_and_its_newer_names(saved, tmp_path, prefix):
    def rename(tensors):
        def name(key):
            _, tower, rest = key.partition("vision_tower.")
            return prefix + rest.removeprefix("vision_model.") if tower else key

        return {name(key): one for key, one in tensors.items()}

    one = copy_of(saved("gemma3"), tmp_path, rename)
    one.check(load(tmp_path), request_of(9, picture(one.model, 1), 3))


@pytest.mark.parametrize("name", MODELS)
def test_random_weights_in_bfloat16_take_the_images_of_warm_up_and_profiling(saved, name):
    engine = load(saved(name).folder, random_weights=True, dtype="bfloat16")
    tower = engine.worker.images.tower
    inputs, tokens = tower.example(typical=True)
    embeddings = tower.encode(inputs)
    assert embeddings.shape == (tower.levels, tokens, 96) and embeddings.isfinite().all()
    inputs, tokens = engine.worker.capacity.images.example
    (answer,) = answer_all(engine, [request_of(([IMAGE] * tokens, inputs))])
    assert answer.end == "length"
