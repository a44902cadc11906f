"""Results as a table, as JSON and as a plot."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from rich import box
from rich.table import Table

from tgi_trtllm._bench.result import BenchResult, Milliseconds

JSON_VERSION = 1
_BUSY_CLIENT = 0.8


def as_json(results: Sequence[BenchResult]) -> str:
    return json.dumps({"version": JSON_VERSION, "results": list(map(asdict, results))}, indent=2)


def as_table(results: Sequence[BenchResult]) -> Table:
    table = Table(
        title=_title(results[0]),
        caption="Times are in milliseconds.",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )
    times = [
        f"{what}\n{rank}"
        for what in ("First\ntoken", "Per\ntoken")
        for rank in ("p50", "p90", "p99")
    ]
    for heading in ("Streams", "Requests", "Output\ntokens/s", *times, "Longest\ngap"):
        table.add_column(heading, justify="right", no_wrap=True)
    for result in results:
        table.add_row(
            f"{min(result.workload.concurrency, result.requests):,}",
            f"{result.requests:,}",
            _number(result.output_tokens_per_second),
            *_percentiles(result.first_token_ms),
            *_percentiles(result.per_token_ms),
            _number(result.gap_ms.max) if result.gap_ms else "-",
        )
    return table


def caveats(result: BenchResult) -> list[str]:
    """Warnings for a result that could mislead."""
    found = []
    if result.client_load > _BUSY_CLIENT and result.seconds > 1:
        found.append("a worker of the benchmark was saturated; add --workers")
    if result.events < 0.9 * result.output_tokens:
        found.append(f"{result.output_tokens:,} tokens came in {result.events:,} events")
    if result.input_tokens != result.requests * result.workload.input_tokens:
        found.append(f"prompts averaged {result.input_tokens / result.requests:.1f} tokens")
    if result.cached_input_tokens:
        found.append(
            f"{result.cached_input_tokens / result.input_tokens:.0%} of the input was cached"
        )
    return found


def plot(results: Sequence[BenchResult], path: Path) -> None:
    """Draws latency against throughput, with one point for each concurrency."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import StrMethodFormatter

    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"{_title(results[0])}. Labels are concurrent streams.")
    ordered = sorted(results, key=lambda result: result.workload.concurrency)
    panels = {"per_token_ms": "Time per token (ms)", "first_token_ms": "Time to first token (ms)"}
    for position, (name, label) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(1, 2, position, xlabel="Output tokens/s", ylabel=label)
        points = [(result, times) for result in ordered if (times := getattr(result, name))]
        rates = [result.output_tokens_per_second for result, _ in points]
        axes.plot(rates, [times.p50 for _, times in points], "o-", label="median")
        axes.plot(rates, [times.p99 for _, times in points], ".--", label="99th percentile")
        for result, times in points:
            point = (result.output_tokens_per_second, times.p50)
            streams = str(result.workload.concurrency)
            axes.annotate(streams, point, xytext=(5, -10), textcoords="offset points", fontsize=8)
        axes.margins(0.08)
        axes.set_xlim(left=0)
        if name == "first_token_ms":
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        else:
            axes.set_ylim(bottom=0)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=120)


def _title(result: BenchResult) -> str:
    workload = result.workload
    return f"{result.model}, {workload.input_tokens} tokens in and {workload.output_tokens} out"


def _percentiles(times: Milliseconds | None) -> list[str]:
    return [_number(time) for time in (times.p50, times.p90, times.p99)] if times else ["-"] * 3


def _number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
