import json

import pytest
import torch

from benchmarks.h100.shapes import config_of
from benchmarks.h100.small_gpu import save_random_awq
from tgi_trtllm._embedded.config import resolve
from tgi_trtllm._embedded.parallel import ONE_RANK
from tgi_trtllm._embedded.worker.loading import _load_model
from tgi_trtllm._options import BackendOptions

pytestmark = pytest.mark.gpu


def test_4_bit_weights_are_as_small_as_their_file_and_never_widened(tmp_path):
    small = {"num_hidden_layers": 6, "vocab_size": 1024, "eos_token_id": 1}
    saved = config_of("llama-8b-awq") | small | {"max_position_embeddings": 16_384}
    (tmp_path / "config.json").write_text(json.dumps(saved))
    size = save_random_awq(tmp_path / "model.safetensors", saved, "cuda").stat().st_size
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model = _load_model(tmp_path, saved, resolve(BackendOptions(device="cuda"), saved), ONE_RANK)
    assert model.depth == 6
    assert torch.cuda.memory_allocated() - before < 1.1 * size
    assert torch.cuda.max_memory_allocated() - before < 2 * size
