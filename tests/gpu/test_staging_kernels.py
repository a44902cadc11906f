import pytest
import torch

from tests.gpu.compare import needs_kernels
from tgi_trtllm._embedded.kernels.staging import stage
from tgi_trtllm._embedded.kernels.staging.reference import Pieces

pytestmark = needs_kernels


@pytest.mark.parametrize("sizes", [(2048, 64), (2500, 7)])
def test_entries_go_into_rows_and_back_into_other_places(bench, sizes):
    pools = [bench.random(3, 6, sizes[0]), bench.random(2, 6, sizes[1]).float()]
    before, pieces = [pool.clone() for pool in pools], Pieces(pools)
    sources, targets = torch.tensor([[4, 1], [0, 5]], device=bench.device)
    rows = torch.zeros(2, 2, pieces.entry_bytes, dtype=torch.uint8, device=bench.device)
    for gpu, staged in zip((bench.gpu, None), rows, strict=True):
        stage(gpu, pieces, sources, staged, gather=True)
    assert rows[0].equal(rows[1])
    stage(bench.gpu, pieces, targets, rows[0], gather=False)
    for pool, original in zip(pools, before, strict=True):
        assert pool.equal(original[:, [4, 1, 2, 3, 4, 1]])
