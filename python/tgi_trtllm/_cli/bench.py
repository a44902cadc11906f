"""`tgi-trtllm bench`."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tgi_trtllm._errors import UserError

if TYPE_CHECKING:
    from tgi_trtllm._bench.result import Result
    from tgi_trtllm._bench.workload import Workload

logger = logging.getLogger(__name__)

_PLOT_FORMATS = (".png", ".svg", ".pdf")


def _count(help: str) -> Any:
    return Option(min=1, metavar="N", help=help)


def bench(
    url: Annotated[str, Argument(metavar="URL", hidden=True)] = "http://127.0.0.1:3000",
    input_tokens: Annotated[int, _count("Tokens in each prompt.")] = 128,
    output_tokens: Annotated[int, _count("Tokens in each answer.")] = 128,
    concurrency: Annotated[
        str, Option(metavar="N[,N...]", help="Requests in flight. A list makes a sweep.")
    ] = "1",
    requests: Annotated[
        int | None, _count("Requests in a run; 4 for each stream if unset.")
    ] = None,
    chat: Annotated[bool, Option("--chat", help="Send chats in place of token ids.")] = False,
    temperature: Annotated[float, Option(min=0, metavar="X", help="0 is greedy.")] = 0.0,
    top_p: Annotated[float | None, Option(min=0, max=1, metavar="X", help="For sampling.")] = None,
    vocab_size: Annotated[int, _count("Token ids in prompts stay below this.")] = 32000,
    seed: Annotated[int | None, Option(metavar="N", help="Repeat the same prompts.")] = None,
    model: Annotated[str | None, Option(metavar="NAME", help="If not the server's first.")] = None,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="API_KEY", help="The server's bearer token.")
    ] = None,
    workers: Annotated[
        int | None, _count("Client processes; by streams and cores if unset.")
    ] = None,
    timeout: Annotated[int, _count("Seconds of silence that fail a request.")] = 600,
    json_path: Annotated[
        Path | None, Option("--json", metavar="FILE", help="Write JSON; - is standard output.")
    ] = None,
    plot_path: Annotated[
        Path | None, Option("--plot", metavar="FILE", help="Plot latency against throughput.")
    ] = None,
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
    results: list[Result] = []
    try:
        for index, level in enumerate(levels):
            workload = Workload(
                input_tokens=input_tokens,
                output_tokens=output_tokens,
                concurrency=level,
                requests=requests,
                chat=chat,
                temperature=temperature,
                top_p=top_p,
                vocab_size=vocab_size,
                seed=None if seed is None else seed + index,
            )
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


def _measure_with_progress(url: str, workload: "Workload", options: dict[str, Any]) -> "Result":
    from rich.console import Console
    from rich.progress import Progress

    from tgi_trtllm._bench.run import measure

    console = Console(stderr=True)
    with Progress(
        console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task(f"{workload.concurrency} at once", total=workload.total_requests)
        return measure(
            url, workload, on_progress=lambda done: progress.update(task, completed=done), **options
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
