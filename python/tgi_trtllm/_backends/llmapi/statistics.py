"""The library's record of each iteration, as the bridge's figures."""

from typing import Any

from tgi_trtllm._contract import Stats

_WAIT_SECONDS = 0.05


class Statistics:
    def __init__(self, llm: Any, *, enabled: bool) -> None:
        self.stats = Stats()
        self.tokens_per_block = 0
        self._llm = llm
        self._enabled = enabled

    async def refresh(self) -> bool:
        """Reads the iterations since the last call, and says whether there were any."""
        found = False
        if self._enabled:
            async for iteration in self._llm.get_stats_async(timeout=_WAIT_SECONDS):
                self._count(iteration)
                found = True
        return found

    def _count(self, iteration: dict[str, Any]) -> None:
        stats = self.stats
        batch = iteration.get("inflightBatchingStats") or {}
        if batch.get("numContextRequests"):
            stats.prefill_steps += 1
        elif batch.get("numGenRequests"):
            stats.decode_steps += 1
        stats.preemptions += batch.get("numPausedRequests", 0)
        if cache := iteration.get("kvCacheStats"):
            self.tokens_per_block = cache.get("tokensPerBlock", 0)
            stats.kv_tokens_total = cache.get("maxNumBlocks", 0) * self.tokens_per_block
            stats.kv_tokens_used = cache.get("usedNumBlocks", 0) * self.tokens_per_block
