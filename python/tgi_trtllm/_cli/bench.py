"""`tgi-trtllm bench`."""

import logging
import math
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tgi_trtllm._cli.command import COUNT, PATH, api_key_option, command, option
from tgi_trtllm._errors import UserError
from tgi_trtllm._progress import Progress

if TYPE_CHECKING:
    from tgi_trtllm._bench.result import BenchResult
    from tgi_trtllm._bench.workload import Workload

logger = logging.getLogger(__name__)

_PLOT_FORMATS = (".png", ".svg", ".pdf")
_RATE_SECONDS = 30


def _finite(
    context: click.Context, parameter: click.Parameter, value: float | None
) -> float | None:
    if value is not None and not math.isfinite(value):
        raise click.BadParameter(f"{value} is not a finite number.")
    return value


_amount_option = partial(option, type=click.FloatRange(min=0), metavar="X", callback=_finite)


@command()
@click.argument("url", default="http://127.0.0.1:3000")
@option("--input-tokens", type=COUNT, metavar="N", default=128, help="New tokens in each prompt.")
@option("--output-tokens", type=COUNT, metavar="N", default=128, help="Tokens in each answer.")
@option(
    "--concurrency",
    metavar="N[,N...]",
    default_text="1, or no limit with a rate",
    help="Streams, which each hold one conversation at a time. A list makes a sweep.",
)
@option(
    "--request-rate",
    metavar="X[,X...]",
    help="Requests in a second, sent at random times whether or not the server keeps up. A list "
    "makes a sweep.",
)
@option(
    "--requests",
    type=COUNT,
    metavar="N",
    default_text=f"4 conversations for each stream, or {_RATE_SECONDS} s of a rate",
    help="Requests in each run, with every turn counted.",
)
@option("--turns", type=COUNT, metavar="N", default=1, help="Requests in each conversation.")
@option(
    "--system-tokens",
    type=click.IntRange(min=0),
    metavar="N",
    default=0,
    help="Tokens in a system prompt that all conversations share.",
)
@_amount_option(
    "--pause", default=0.0, help="Seconds between an answer and the next turn, on average."
)
@_amount_option("--max-first-token-ms", help="A slower request is not goodput.")
@_amount_option("--max-per-token-ms", help="A slower request is not goodput.")
@option(
    "--chat",
    is_flag=True,
    help="Send random words to `/v1/chat/completions`, in place of token ids to "
    "`/v1/completions`. The template counts as input.",
)
@option(
    "--temperature", type=click.FloatRange(min=0), metavar="X", default=0.0, help="0 is greedy."
)
@option("--top-p", type=click.FloatRange(0, 1), metavar="X", help="For sampling.")
@option(
    "--vocab-size",
    type=COUNT,
    metavar="N",
    default=32000,
    help="Token ids in prompts stay below this.",
)
@option(
    "--seed",
    type=int,
    metavar="N",
    default_text="a new one",
    help="Repeat the same times and prompts, which a prefix cache will then know.",
)
@option(
    "--model", metavar="NAME", default_text="the first in `/v1/models`", help="The name to send."
)
@api_key_option
@option(
    "--workers",
    type=COUNT,
    metavar="N",
    default_text="one for 32 streams, up to 6 or half the cores",
    help="Client processes.",
)
@option(
    "--timeout",
    type=COUNT,
    metavar="N",
    default=600,
    help="Seconds of silence that fail a request.",
)
@option(
    "--json",
    "json_path",
    type=PATH,
    metavar="FILE",
    help="Write every figure to a file; `-` is standard output.",
)
@option(
    "--plot",
    "plot_path",
    type=PATH,
    metavar="FILE",
    help="Draw latency against throughput as PNG, SVG or PDF. It needs matplotlib (the `plot` "
    "extra).",
)
def bench(
    url: str,
    concurrency: str | None,
    request_rate: str | None,
    model: str | None,
    api_key: str | None,
    workers: int | None,
    timeout: int,
    json_path: Path | None,
    plot_path: Path | None,
    **workload_fields: Any,
) -> None:
    """Measure any OpenAI-compatible server.

    Streams answers of a fixed length to distinct random prompts from URL, by default
    http://127.0.0.1:3000. It fails if a request fails or comes back short.
    """
    from rich.console import Console

    from tgi_trtllm._bench import report
    from tgi_trtllm._bench.workload import Workload

    workloads = _sweep(Workload(**workload_fields), concurrency, request_rate)
    json_only = str(json_path) == "-"
    _check_outputs(json_path, plot_path)
    results: list[BenchResult] = []
    try:
        for index, workload in enumerate(workloads):
            if workload.seed is not None:
                workload = replace(workload, seed=workload.seed + index)
            options = {"model": model, "api_key": api_key, "workers": workers, "timeout": timeout}
            results.append(_measure_with_progress(url, workload, options))
            for caveat in report.caveats(results[-1]):
                logger.warning("Note: at %s, %s.", _describe(workload), caveat)
    finally:
        # A sweep that fails at its heaviest level still shows the levels before it.
        if results:
            console = Console(stderr=json_only, markup=False, highlight=False)
            console.width = max(console.width, 120)
            console.print(report.as_table(results))
    if json_only:
        print(report.as_json(results))
    try:
        if json_path and not json_only:
            json_path.write_text(report.as_json(results) + "\n")
        if plot_path:
            report.plot(results, plot_path)
    except OSError as error:
        raise UserError(f"Cannot write {error.filename}: {error.strerror}.") from error


def _measure_with_progress(
    url: str, workload: "Workload", options: dict[str, Any]
) -> "BenchResult":
    from tgi_trtllm._bench.run import measure

    description = _describe(workload).capitalize()
    with closing(Progress(workload.total_requests, description, transient=True)) as progress:
        return measure(
            url,
            workload,
            on_progress=lambda done: progress.advance(done - progress.done),
            **options,
        )


def _describe(workload: "Workload") -> str:
    if workload.request_rate:
        return f"{workload.request_rate:g} requests/s"
    return f"concurrency {workload.concurrency}"


def _sweep(base: "Workload", concurrency: str | None, rates: str | None) -> "list[Workload]":
    if base.pause and base.turns == 1:
        raise UserError("--pause comes between the turns of a conversation. Raise --turns.")
    levels = [] if concurrency is None else _levels(concurrency)
    if rates is None:
        return [replace(base, concurrency=level) for level in levels or [1]]
    if len(levels) > 1:
        raise UserError("With --request-rate, --concurrency takes one count.")
    workloads = []
    for rate in _rates(rates):
        requests = base.requests or math.ceil(rate * _RATE_SECONDS / base.turns) * base.turns
        paced = replace(base, request_rate=rate, requests=requests)
        workloads.append(replace(paced, concurrency=levels[0] if levels else paced.conversations))
    return workloads


def _rates(text: str) -> list[float]:
    with suppress(ValueError):
        rates = [float(part) for part in text.split(",")]
        if all(0 < rate < math.inf for rate in rates):
            return rates
    raise UserError(f"--request-rate takes a number above 0 or a list such as 2,8, not {text!r}.")


def _levels(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise UserError(f"--concurrency takes a count or a list such as 1,8,64, not {text!r}.")
    return [int(part) for part in parts]


def _check_outputs(json_path: Path | None, plot_path: Path | None) -> None:
    """Before the run, which may be long."""
    for path in (json_path, plot_path):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise UserError(f"Cannot write {path}: give a file in a folder that exists.")
    if plot_path and plot_path.suffix.lower() not in _PLOT_FORMATS:
        raise UserError(f"--plot takes a file that ends in one of {', '.join(_PLOT_FORMATS)}.")
    if plot_path and find_spec("matplotlib") is None:
        raise UserError("--plot needs matplotlib. Install it with `pip install matplotlib`.")
