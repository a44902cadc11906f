"""Runs the checks on three servers in turn, so that one which does not start hides no other."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple

from tgi_trtllm._model.model import Model
from tgi_trtllm._self_check.checks import SMALL_CACHE_TOKENS, TOTAL_TOKENS, Checks
from tgi_trtllm._self_check.reference import Reference
from tgi_trtllm._self_check.server import Refused, Wrong, log_tail, serving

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
        yield from stage("start", flags, Checks.of_requests)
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


def _stage(
    reference: Reference,
    log: Path,
    name: str,
    flags: Sequence[str],
    choose: Callable[[Checks], Mapping[str, Callable[[], str]]],
    optional: str | None = None,
) -> Iterator[Line]:
    try:
        with serving(flags, log, optional) as server:
            yield Line("ok", name, f"on {server.info()['backend']}")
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
