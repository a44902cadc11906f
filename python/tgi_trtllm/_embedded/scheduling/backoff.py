"""Speculates only while that is measurably faster than plain decoding."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

_PROBING_SHARE = 0.01
"""The share of time that may be lost to trying the slower way, to notice when it stops being so."""
_PROBE_COST_IN_STEPS = (0.04, 4.0)
"""What a probe is taken to cost, at least and at most. The upper bound keeps a timing that a stall
has spoilt from putting off the probe that would correct it."""
_TRIALS = 2
"""Steps of each kind that are timed before a batch size is judged."""
_TIME_SMOOTHING = 0.3
_YIELD_SMOOTHING = 0.1


@dataclass
class _StepTimes:
    """Seconds for a step of one batch size, by whether it speculates."""

    seconds: dict[bool, float] = field(default_factory=dict)
    timed: Counter[bool] = field(default_factory=Counter)

    def observe(self, speculated: bool, seconds: float) -> None:
        known = self.seconds.get(speculated, seconds)
        # A stall only ever makes a step slower, so believe good news at once.
        smoothed = known + _TIME_SMOOTHING * (min(seconds, 2 * known) - known)
        self.seconds[speculated] = min(seconds, smoothed)
        self.timed[speculated] += 1


class Backoff:
    def __init__(self, drafts: int) -> None:
        self._drafts = drafts
        self._times: defaultdict[int, _StepTimes] = defaultdict(_StepTimes)
        self._yield = 1 + drafts / 2
        self._budget = 0.0

    def drafts(self, sequences: int) -> int:
        """How many tokens to draft in the next step."""
        times = self._times[sequences.bit_length()]
        if times.timed[True] < _TRIALS:
            return self._drafts
        if times.timed[False] < _TRIALS:
            return 0
        saved = self._yield * times.seconds[False] - times.seconds[True]
        speculate = saved > 0
        least, most = (steps * min(times.seconds.values()) for steps in _PROBE_COST_IN_STEPS)
        probe_loss = saved / self._yield if speculate else -saved
        if self._budget >= min(max(probe_loss, least), most):
            self._budget = 0.0
            speculate = not speculate
        return self._drafts if speculate else 0

    def observe(self, sequences: int, accepted: int | None, seconds: float | None) -> None:
        """`accepted` is None for a plain step, and `seconds` for one with prefill."""
        if accepted is not None:
            self._yield += _YIELD_SMOOTHING * (1 + accepted / sequences - self._yield)
        if seconds is not None:
            self._times[sequences.bit_length()].observe(accepted is not None, seconds)
            self._budget += _PROBING_SHARE * seconds
