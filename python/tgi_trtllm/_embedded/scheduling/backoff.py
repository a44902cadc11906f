"""Speculates only while that is measurably faster than plain decoding."""

from collections import defaultdict
from dataclasses import dataclass, field

_PROBING_SHARE = 0.01
"""The share of time that may be lost to trying the slower way, to notice when it stops being so."""
_MIN_STEPS_APART = 4
_TIME_SMOOTHING = 0.3
_YIELD_SMOOTHING = 0.1


@dataclass
class _StepTimes:
    """Seconds for a step of one batch size, by whether it speculates."""

    seconds: dict[bool, float] = field(default_factory=dict)

    def observe(self, speculated: bool, seconds: float) -> None:
        known = self.seconds.get(speculated, seconds)
        # A hiccup only ever makes a step slower, so believe good news at once.
        smoothed = known + _TIME_SMOOTHING * (min(seconds, 2 * known) - known)
        self.seconds[speculated] = min(seconds, smoothed)


class Backoff:
    def __init__(self, drafts: int) -> None:
        self._drafts = drafts
        self._times: defaultdict[int, _StepTimes] = defaultdict(_StepTimes)
        self._yield = 1 + drafts / 2
        self._budget = 0.0

    def drafts(self, sequences: int) -> int:
        """How many tokens to draft in the next step."""
        seconds = self._times[sequences.bit_length()].seconds
        if len(seconds) < 2:
            return 0 if True in seconds else self._drafts
        saved = self._yield * seconds[False] - seconds[True]
        speculate = saved > 0
        probe_loss = saved / self._yield if speculate else -saved
        if self._budget >= max(probe_loss, _MIN_STEPS_APART * _PROBING_SHARE * seconds[False]):
            self._budget = 0.0
            speculate = not speculate
        return self._drafts if speculate else 0

    def observe(self, sequences: int, accepted: int | None, seconds: float | None) -> None:
        """`accepted` is None for a plain step, and `seconds` for one that also read prompts."""
        if accepted is not None:
            self._yield += _YIELD_SMOOTHING * (1 + accepted / sequences - self._yield)
        if seconds is not None:
            self._times[sequences.bit_length()].observe(accepted is not None, seconds)
            self._budget += _PROBING_SHARE * seconds
