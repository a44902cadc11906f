"""`tgi-trtllm bench`."""

import logging
from contextlib import closing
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


@command()
@click.argument("url", default="http://127.0.0.1:3000")
@option("--input-tokens", type=COUNT, metavar="N", default=128, help="Tokens in each prompt.")
@option("--output-tokens", type=COUNT, metavar="N", default=128, help="Tokens in each answer.")
@option(
    "--concurrency",
    metavar="N[,N...]",
    default="1",
    help="Requests in flight. A list makes a sweep.",
)
@option(
    "--requests",
    type=COUNT,
    metavar="N",
    default_text="4 for each stream",
    help="Requests in each run.",
)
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
    help="Repeat the same prompts, which a prefix cache will then know.",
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
    concurrency: str,
    seed: int | None,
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

    levels = _levels(concurrency)
    json_only = str(json_path) == "-"
    _check_outputs(json_path, plot_path)
    results: list[BenchResult] = []
    try:
        for index, level in enumerate(levels):
            level_seed = None if seed is None else seed + index
            workload = Workload(concurrency=level, seed=level_seed, **workload_fields)
            options = {"model": model, "api_key": api_key, "workers": workers, "timeout": timeout}
            results.append(_measure_with_progress(url, workload, options))
            for caveat in report.caveats(results[-1]):
                logger.warning("Note: at concurrency %d, %s.", level, caveat)
    finally:
        # A sweep that fails at its heaviest level still shows the levels before it.
        if results:
            console = Console(stderr=json_only, markup=False, highlight=False)
            console.width = max(console.width, 100)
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

    description = f"{workload.concurrency} at once"
    with closing(Progress(workload.total_requests, description, transient=True)) as progress:
        return measure(
            url,
            workload,
            on_progress=lambda done: progress.advance(done - progress.done),
            **options,
        )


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
