"""Rotary position embeddings and the ways in which checkpoints stretch them."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

# "dynamic" only departs from the default beyond the trained length, which is never served.
ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "proportional", "yarn")
ROPE_KEYS = (
    *("rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"),
    *("low_freq_factor", "high_freq_factor"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
)
"""The parameters that these types understand."""


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Tensor
    """One for each pair of channels that rotates."""
    amplitude: float = 1.0
    span: int = 0
    """The distance between a pair's two channels, if that is not half the head."""
    sections: tuple[int, ...] = ()
    """With M-RoPE: how many pairs go by an image token's time, row and column."""

    @staticmethod
    def read(parameters: dict[str, Any], head_dim: int, max_positions: int) -> "Rope":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        frequencies = 1.0 / float(parameters["rope_theta"]) ** exponents
        match parameters["rope_type"]:
            case "linear":
                return Rope(frequencies / parameters["factor"])
            case "llama3":
                return Rope(_llama3(frequencies, parameters))
            case "proportional":
                pairs = int(parameters.get("partial_rotary_factor", 1) * head_dim // 2)
                return Rope(frequencies[:pairs] / parameters.get("factor", 1))
            case "yarn":
                return _yarn(frequencies, parameters, max_positions)
        return Rope(frequencies)

    def table(self, positions: int, device: torch.device) -> Tensor:
        steps = torch.arange(positions, dtype=torch.float32, device=device)
        angles = torch.outer(steps, self.frequencies.to(device))
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * self.amplitude

    def axes(self, device: torch.device) -> Tensor | None:
        """Which of those three each column of the table goes by. They take turns, and time has
        what is left."""
        if not self.sections:
            return None
        pairs = range(len(self.frequencies))
        axes = [pair % 3 if pair // 3 < self.sections[pair % 3] else 0 for pair in pairs]
        return torch.tensor(2 * axes, device=device)


def _blend(frequencies: Tensor, factor: float, kept: Tensor) -> Tensor:
    """Slows each frequency by `factor` where `kept` is 0, and leaves it where it is 1."""
    return torch.lerp(frequencies / factor, frequencies, kept.clamp(0, 1))


def _llama3(frequencies: Tensor, parameters: dict[str, Any]) -> Tensor:
    turns = parameters["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    return _blend(frequencies, parameters["factor"], (turns - low) / (high - low))


def yarn_mscale(factor: float, strength: float) -> float:
    return 1.0 if factor <= 1 else 0.1 * strength * math.log(factor) + 1.0


def _yarn(frequencies: Tensor, parameters: dict[str, Any], max_positions: int) -> Rope:
    trained = parameters.get("original_max_position_embeddings") or max_positions
    factor = parameters.get("factor") or max_positions / trained
    pairs = len(frequencies)

    def pair_making(turns: float) -> float:
        theta = parameters["rope_theta"]
        return pairs * math.log(trained / (turns * 2 * math.pi)) / math.log(theta)

    mscale = partial(yarn_mscale, factor)
    first = pair_making(parameters.get("beta_fast") or 32)
    last = pair_making(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - (torch.arange(pairs) - first) / ((last - first) or 0.001)

    amplitude = parameters.get("attention_factor")
    if amplitude is None:
        over, under = parameters.get("mscale"), parameters.get("mscale_all_dim")
        amplitude = mscale(over) / mscale(under) if over and under else mscale(1.0)
    return Rope(_blend(frequencies, factor, kept), amplitude)
