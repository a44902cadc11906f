"""As much of tensor parallelism as one GPU can run: NCCL with one rank, and two ranks over gloo."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch
from torch import distributed

from tests.embedded.adapters import linear_shapes, merged, save_adapter
from tests.embedded.checkpoints import save_random
from tests.embedded.drafts import save_draft
from tests.embedded.driving import answer_all, assert_greedy, crowd, greedy_errors, random_prompt
from tests.embedded.ranks import SharedRanks
from tests.embedded.test_host_cache import SMALL as WITH_HOST_TIER
from tests.embedded.test_host_cache import check_restoring
from tests.embedded.test_quantized_experts import save_mxfp4
from tests.embedded.vision import WithImages, picture, request_of, save_vision_model
from tgi_trtllm._contract import Adapter, Request
from tgi_trtllm._embedded.config import resolve
from tgi_trtllm._embedded.engine import Engine
from tgi_trtllm._embedded.worker.loading import load_worker
from tgi_trtllm._embedded.worker.ranks.group import abort, join
from tgi_trtllm._options import BackendOptions

pytestmark = pytest.mark.gpu

OPTIONS = {"dtype": "float32", "max_batch_total_tokens": 1024, "max_batch_prefill_tokens": 32}
REQUESTS = [replace(request, max_new_tokens=8) for request in crowd(4)]


@pytest.fixture(scope="module")
def two_ranks():
    with closing(SharedRanks(2, "cuda")) as ranks:
        yield ranks


def check(engine, model, requests=REQUESTS):
    for request, answered in zip(requests, answer_all(engine, requests), strict=True):
        assert_greedy(model, request, answered, tolerance=2e-3)


def with_draft(folder):
    model = save_random(folder, "llama", num_hidden_layers=4)
    draft = save_draft(folder / "draft", model.config, aux_layers=[1, 2, 3])
    return model, OPTIONS | {"speculate": 3, "draft_model": draft.folder}


def test_nccl_sums_inside_the_graphs_and_shuts_down(tmp_path, monkeypatch):
    model, options = with_draft(tmp_path)
    config = replace(resolve(BackendOptions(device="cuda", **options), {}), draft_schedule=(True,))
    parallel, all_reduce, recording = join(0, config, tmp_path), distributed.all_reduce, []
    assert isinstance(parallel.group, distributed.ProcessGroupNCCL)

    def noted(*args, **kwargs):
        recording.append(torch.cuda.is_current_stream_capturing())
        all_reduce(*args, **kwargs)

    monkeypatch.setattr(distributed, "all_reduce", noted)
    with closing(Engine(load_worker(tmp_path, config, parallel), config)) as engine:
        assert sum(recording) > 2 * model.config.num_hidden_layers * len(config.graph_sizes)
        recording.clear()
        check(engine, model)
    abort(parallel)
    # Only the draft's cache is updated outside a graph, with one lookup of embeddings.
    assert len(recording) <= engine.stats.prefill_steps + engine.stats.decode_steps


def test_two_ranks_speculate(two_ranks, tmp_path):
    model, options = with_draft(tmp_path)
    with two_ranks(tmp_path, **options) as engine:
        check(engine, model)


def test_two_ranks_share_an_adapter_and_restore_a_prefix(two_ranks, tmp_path):
    model = save_random(tmp_path, "llama")
    adapted = merged(model, save_adapter(tmp_path / "one", linear_shapes(model)))
    with two_ranks(tmp_path, enable_lora=True, **OPTIONS | WITH_HOST_TIER) as engine:
        check_restoring(engine, model, tolerance=2e-3)
        engine.load_adapter(Adapter(1, "one", str(tmp_path / "one")))
        check(engine, adapted, [Request(1, random_prompt(40), 8, adapter=1)])


@pytest.mark.parametrize("variant", ["qwen3.5-moe", "deepseek-v3"])
def test_two_ranks_share_other_layers(two_ranks, tmp_path, variant):
    model = save_random(tmp_path, variant, initializer_range=0.08)
    with two_ranks(tmp_path, **OPTIONS) as engine:
        check(engine, model)


def test_two_ranks_take_an_image(two_ranks, tmp_path):
    model = save_vision_model(tmp_path, "qwen3-vl")
    request = request_of(21, picture(model, 1), 9)
    with two_ranks(tmp_path, **OPTIONS) as engine:
        check(engine, WithImages(model, request), [request])


def test_two_ranks_cut_4_bit_experts(two_ranks, tmp_path):
    model = save_mxfp4(tmp_path)
    with two_ranks(tmp_path, **OPTIONS) as engine:
        answers = zip(REQUESTS, answer_all(engine, REQUESTS), strict=True)
    errors = [greedy_errors(model, request.prompt, answered)[0] for request, answered in answers]
    # They meet activations in 16 bits.
    assert torch.cat(errors).median() < 0.01
