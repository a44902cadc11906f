"""The library's record of each iteration, as the bridge's figures."""

import asyncio
from typing import Any

from tgi_trtllm._contract import Stats

_WAIT_SECONDS = 0.05


class Statistics:
    def __init__(self, llm: Any, *, enabled: bool) -> None:
        self.stats = Stats()
        self._llm = llm
        self._enabled = enabled

    async def refresh(self) -> bool:
        """Reads the iterations since the last call, and says whether there were any."""
        if not self._enabled:
            return False
        # Even `get_stats_async` blocks, on a call to the worker.
        iterations = await asyncio.to_thread(self._llm.get_stats, timeout=_WAIT_SECONDS)
        for iteration in iterations:
            self._count(iteration)
        return bool(iterations)

    def set_host_tier_apart(self) -> None:
        """Call it when idle. The library counts all of that tier, in the size and as in use."""
        stats = self.stats
        stats.host_tokens_total = stats.kv_tokens_used
        stats.kv_tokens_total -= stats.host_tokens_total

    def _count(self, iteration: dict[str, Any]) -> None:
        stats = self.stats
        batch = iteration.get("inflightBatchingStats") or {}
        if batch.get("numContextRequests"):
            stats.prefill_steps += 1
        elif batch.get("numGenRequests"):
            stats.decode_steps += 1
        stats.preemptions += batch.get("numPausedRequests", 0)
        if cache := iteration.get("kvCacheStats"):
            stats.kv_block_size = size = cache.get("tokensPerBlock", 0)
            host = stats.host_tokens_total
            stats.kv_tokens_total = cache.get("maxNumBlocks", 0) * size - host
            stats.kv_tokens_used = max(cache.get("usedNumBlocks", 0) * size - host, 0)
