"""Results as a table, as JSON and as a plot."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from rich import box
from rich.table import Table

from tgi_trtllm._bench.result import BenchResult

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
    rows = [_row(result) for result in results]
    for heading in rows[0]:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*row.values())
    return table


def caveats(result: BenchResult) -> list[str]:
    """Warnings for a result that could mislead."""
    found = []
    if result.client_load > _BUSY_CLIENT and result.seconds > 1:
        found.append("a worker of the benchmark was saturated; add --workers")
    if result.events < 0.9 * result.output_tokens:
        found.append(f"{result.output_tokens:,} tokens came in {result.events:,} events")
    if result.input_tokens != result.workload.total_input_tokens:
        found.append(f"prompts averaged {result.input_tokens / result.requests:.1f} tokens")
    if result.cached_input_tokens and not result.workload.shares_prefixes:
        found.append(f"{_cached(result)} of the input was cached")
    if result.workload.shares_prefixes and not result.cached_input_tokens:
        found.append(
            "the server reported no cached tokens; vLLM needs --enable-prompt-tokens-details"
        )
    return found


def plot(results: Sequence[BenchResult], path: Path) -> None:
    """Draws latency against throughput, with one point for each concurrency or rate."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import StrMethodFormatter

    figure = Figure(figsize=(10, 4), layout="constrained")
    unit = "requests/s" if results[0].workload.request_rate else "concurrent streams"
    figure.suptitle(f"{_title(results[0])}. Labels are {unit}.", wrap=True)
    ordered = sorted(results, key=_level)
    panels = {"per_token_ms": "Time per token (ms)", "first_token_ms": "Time to first token (ms)"}
    for position, (name, label) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(1, 2, position, xlabel="Output tokens/s", ylabel=label)
        points = [(result, times) for result in ordered if (times := getattr(result, name))]
        rates = [result.output_tokens_per_second for result, _ in points]
        axes.plot(rates, [times.p50 for _, times in points], "o-", label="median")
        axes.plot(rates, [times.p99 for _, times in points], ".--", label="99th percentile")
        for result, times in points:
            point = (result.output_tokens_per_second, times.p50)
            level = f"{_level(result):g}"
            axes.annotate(level, point, xytext=(5, -10), textcoords="offset points", fontsize=8)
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
    title = f"{result.model}, {workload.input_tokens} tokens in and {workload.output_tokens} out"
    if workload.turns > 1:
        title += f" in each of {workload.turns} turns"
    if workload.system_tokens:
        title += f", after {workload.system_tokens} shared"
    return title


def _level(result: BenchResult) -> float:
    return result.workload.request_rate or result.workload.concurrency


def _row(result: BenchResult) -> dict[str, str]:
    workload = result.workload
    if workload.request_rate:
        row = {"Rate": f"{workload.request_rate:g}"}
    else:
        row = {"Streams": f"{min(workload.concurrency, workload.conversations):,}"}
    row["Requests"] = f"{result.requests:,}"
    row["Output\ntokens/s"] = _number(result.output_tokens_per_second)
    for what, times in (("First", result.first_token_ms), ("Per", result.per_token_ms)):
        for rank in ("p50", "p90", "p99"):
            row[f"{what}\ntoken\n{rank}"] = _number(getattr(times, rank)) if times else "-"
    row["Longest\ngap"] = _number(result.gap_ms.max) if result.gap_ms else "-"
    if workload.shares_prefixes:
        row["Cached"] = _cached(result)
    if result.good_requests_per_second is not None:
        row["Goodput"] = _number(result.good_requests_per_second)
    return row


def _cached(result: BenchResult) -> str:
    return f"{result.cached_input_tokens / result.input_tokens:.0%}"


def _number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
