"""Rewrites what is derived from the flags: the docs' tables, and the types of `LLM`'s keywords.

Run it with `make options`. It replaces the text between "Begin generated" and "End generated".
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from tgi_trtllm._backends.select import all_backends
from tgi_trtllm._cli.app import app
from tgi_trtllm._cli.command import Option
from tgi_trtllm._options import BACKEND_FLAGS, BackendOptions, ImageOptions, ModelOptions, flags_of
from tgi_trtllm._options.runtime import KEYWORDS

ROOT = Path(__file__).parents[1]
_BLOCK = re.compile(r"(Begin generated: ([\w-]+)[^\n]*\n).*?([^\n]*End generated)", re.DOTALL)


def generated_files() -> dict[Path, str]:
    """What each file with generated blocks should hold."""
    renderers: dict[str, Callable[[str], Iterator[str]]] = {
        "docs/options.md": _tables,
        "docs/tensorrt-llm.md": lambda command: _table(_options(command), backends=False),
        "python/tgi_trtllm/_options/backend.py": lambda _: _keywords(BackendOptions),
        "python/tgi_trtllm/_options/images.py": lambda _: _keywords(ImageOptions),
        "python/tgi_trtllm/_options/model.py": lambda _: _keywords(ModelOptions),
    }
    return {
        ROOT / name: _BLOCK.sub(partial(_fill, render), (ROOT / name).read_text())
        for name, render in renderers.items()
    }


def _fill(render: Callable[[str], Iterator[str]], block: re.Match[str]) -> str:
    text = "".join(f"{line}\n" for line in render(block[2]))
    return block[1] + text.replace("\n\n\n", "\n\n") + block[3]


def _options(command: str) -> list[Option]:
    return [p for p in app.commands[command].params if isinstance(p, Option) and not p.hidden]


def _tables(command: str) -> Iterator[str]:
    sections = defaultdict(list)
    for option in _options(command):
        sections[option.section].append(option)
    for heading, options in sections.items():
        if len(sections) > 1:
            yield from ("", f"### {heading}")
        yield from _table(options, backends=any(o.name in BACKEND_FLAGS for o in options))


def _table(options: list[Option], *, backends: bool) -> Iterator[str]:
    headings = ["Flag", "Default", *["Backends"] * backends, "Meaning"]
    rows = [headings, ["---"] * len(headings)]
    for option in options:
        names = ", ".join(f"`{name}`" for name in (*option.opts, *option.secondary_opts))
        meaning = option.markdown
        if isinstance(option.envvar, list) and (others := option.envvar[1:]):
            meaning += f" Also read from {' or '.join(f'`{name}`' for name in others)}."
        supported = [_supported_by(str(option.name))] * backends
        rows.append([names, option.default_text or "", *supported, meaning])
    yield from ("", *(f"| {' | '.join(row)} |".replace("|  |", "| |") for row in rows), "")


def _supported_by(name: str) -> str:
    """Names the synthetic backend only for a flag that no other supports."""
    if name not in BACKEND_FLAGS:
        return "all"
    able = [backend for backend in all_backends() if name in backend.supported_flags]
    real = [backend for backend in able if backend.runs_model]
    if real == [backend for backend in all_backends() if backend.runs_model]:
        return "all"
    return ", ".join(f"`{backend.name}`" for backend in real or able)


def _keywords(options: type) -> Iterator[str]:
    for name, flag in flags_of(options).items():
        if name in KEYWORDS:
            hint = "str | os.PathLike[str]" if flag.type is Path else flag.type.__name__
            yield f"    {name}: {hint}{' | dict[str, object]' * (flag.metavar == 'JSON')}"


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text)
