"""Runs the checks on several servers in turn, so that one which does not start hides no other."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple

from tgi_trtllm._backends.record import Backend
from tgi_trtllm._backends.select import get_backend
from tgi_trtllm._model.model import Model
from tgi_trtllm._self_check.checks import SMALL_CACHE_TOKENS, TOTAL_TOKENS, Checks
from tgi_trtllm._self_check.reference import Reference
from tgi_trtllm._self_check.server import Refused, Wrong, build_engine, log_tail, serving

_SIZES = ("--max-total-tokens", str(TOTAL_TOKENS), "--max-batch-size", "4")
_HOST_CACHE = ("--host-cache-gib", "1", "--max-batch-total-tokens", str(SMALL_CACHE_TOKENS))


class Line(NamedTuple):
    verdict: Literal["ok", "refused", "WRONG"]
    name: str
    detail: str


def check(model: Model, flags: Sequence[str]) -> Iterator[Line]:
    """`flags` are for `serve`."""
    reference = Reference(model)
    flags = ["--model-id", model.id, *_SIZES, *flags]
    with TemporaryDirectory(prefix="tgi-trtllm-") as scratch:
        folders = {name: Path(scratch, name) for name in ("first", "second", "third")}
        factors = {
            name: reference.random_adapter(folder, seed)
            for seed, (name, folder) in enumerate(folders.items())
        }
        listed = ",".join(f"{name}={folder}" for name, folder in folders.items())
        stage = partial(_stage, reference, Path(scratch, "log"))
        backend = yield from stage("start", flags, Checks.of_requests)
        if backend and backend.runs_model and "engine" in backend.model_kinds:
            yield from _score_prompts(model, reference, Path(scratch))
        yield from stage(
            "start with adapters",
            [*flags, "--lora-adapters", listed, "--max-loras", "2"],
            lambda checks: {"adapters": partial(checks.adapters, factors)},
            optional="--lora-adapters",
        )
        yield from stage(
            "start with a host cache",
            [*flags, *_HOST_CACHE],
            lambda checks: {"host cache": checks.host_cache},
            optional="--host-cache-gib",
        )
        yield from stage(
            "start with speculation",
            ["--speculate", "3", *flags],  # The caller's own count comes later, and so wins.
            lambda checks: {"speculation": checks.speculation},
            optional="--speculate",
        )


def _score_prompts(model: Model, reference: Reference, scratch: Path) -> Iterator[Line]:
    """The engine that `serve` builds cannot, so this one is built for it."""
    name, engine, log = "start with prefill logprobs", str(scratch / "engine"), scratch / "log"
    try:
        build_engine(
            ["--model-id", model.id, "-o", engine, "--enable-prefill-logprobs", *_SIZES], log
        )
    except Wrong as fault:
        yield Line("WRONG", name, str(fault))
        return
    yield from _stage(
        reference,
        log,
        name,
        ["--model-id", engine],
        lambda checks: {"prompt logprobs on that engine": checks.prompt_logprobs},
    )


def _stage(
    reference: Reference,
    log: Path,
    name: str,
    flags: Sequence[str],
    choose: Callable[[Checks], Mapping[str, Callable[[], str]]],
    optional: str | None = None,
) -> Generator[Line, None, Backend | None]:
    """Returns the backend, if it started."""
    backend = None
    try:
        with serving(flags, log, optional) as server:
            backend = get_backend(server.info()["backend"])
            yield Line("ok", name, f"on {backend.name}")
            for each, run in choose(Checks(server, reference)).items():
                try:
                    yield Line("ok", each, run())
                except Refused as refusal:
                    yield Line("refused", each, str(refusal))
                except Wrong as fault:
                    yield Line("WRONG", each, str(fault))
                except OSError as error:
                    raise Wrong(
                        f"lost at {each} ({error}). Its log ends:\n{log_tail(log)}"
                    ) from None
                except Exception as error:  # An answer of an unforeseen shape is a finding too.
                    yield Line("WRONG", each, f"{type(error).__name__}: {error}")
    except Refused as refusal:
        yield Line("refused", name, str(refusal))
    except Wrong as fault:
        yield Line("WRONG", name, str(fault))
    return backend
