"""The Rust modules import one way. The compiler allows circles, so this reads the sources."""

import re
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CRATES = ["backends/bridge", "backends/trtllm", "python/native", "router", "router/chat"]
# From the top. Each may import only those after it.
ROUTER_LAYERS = [
    "serving",
    "api",
    "generator",
    "generation",
    "validation",
    "images",
    "request",
    "telemetry",
    "adapters",
    "admission",
    "model",
    "fetch",
    "config",
    "prompt",
    "stop_strings",
    "tokenizer",
    "workers",
    "json_values",
    "error",
    "flags",
    "tls",
]

_COMMENT_OR_STRING = re.compile(r"""//.*|'\\?"'|r(#+)"(?s:.*?)"\1|"(?s:\\.|[^"\\])*\"""")
_VISIBILITY = re.compile(r"\bpub\([^)]*\)")
_USE = re.compile(r"\b(pub\s+)?use\s+([^;]+);")
_PATH = re.compile(r"\b\w+(?:::\w+)+")


def expand(tree):
    """The paths in a `use` tree, each with the name that it gets."""
    tree = "".join(re.sub(r"\s+as\s+", "=", tree).split())
    while group := re.search(r"([\w:$]*)\{([^{}]*)\}", tree):
        items = ",".join(group[1] + item for item in group[2].split(",") if item)
        tree = tree[: group.start()] + items + tree[group.end() :]
    for item in filter(None, tree.split(",")):
        path, _, alias = item.lstrip("$").removesuffix("::self").partition("=")
        yield path.split("::"), alias or path.rpartition("::")[2]


def imports(source_folder):
    """Pairs of a module and one that it uses. A re-export leads on to where the item is defined."""
    texts = {}
    for file in source_folder.rglob("*.rs"):
        parts = file.relative_to(source_folder).with_suffix("").parts
        if parts[0] != "tests":
            code = file.read_text().partition("#[cfg(test)]\nmod tests {")[0]
            module = parts[:-1] if parts[-1] in ("mod", "lib") else parts
            texts[module] = _VISIBILITY.sub("pub", _COMMENT_OR_STRING.sub("", code))
    names, paths = defaultdict(dict), defaultdict(list)
    for module, text in texts.items():
        for public, tree in _USE.findall(text):
            for path, name in expand(tree):
                names[module][name] = path
                paths[module] += [] if public else [path]
        paths[module] += [path.split("::") for path in _PATH.findall(_USE.sub("", text))]
        paths[module] += [[name] for name in names[module].keys() & _words(_USE.sub("", text))]

    def home(module, path, seen=()):
        for position, name in enumerate(path):
            if name in ("crate", "super", "self"):
                module = {"crate": (), "super": module[:-1], "self": module}[name]
            elif (*module, name) in texts:
                module = (*module, name)
            elif name in names[module] and (module, name) not in seen:
                rest = names[module][name] + path[position + 1 :]
                return home(module, rest, (*seen, (module, name)))
            elif position == 0:
                return None  # Another crate's, or this module's own.
            else:
                glob = names[module].get("*")
                return home(module, glob[:-1]) if glob else module
        return module

    found = {(module, home(module, path)) for module in texts for path in paths[module]}
    return {(module, used) for module, used in found if used not in (None, module)}


def _words(text):
    return set(re.findall(r"\w+", text))


def siblings(module, used):
    """The two files or folders, side by side in one folder, that an import runs between."""
    shared = next((n for n, (a, b) in enumerate(zip(module, used, strict=False)) if a != b), None)
    depth = 1 + (min(len(module), len(used)) if shared is None else shared)
    return tuple("::".join((*each, "mod")[:depth]) for each in (module, used))


def circle(source_folder):
    graph = TopologicalSorter()
    for module, used in imports(source_folder):
        graph.add(*siblings(module, used))
    try:
        graph.prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return None


def upward(source_folder, layers):
    tops = {(module[0], used[0]) for module, used in imports(source_folder) if module and used}
    return {(module, used) for module, used in tops if layers.index(used) < layers.index(module)}


@pytest.mark.parametrize("crate", CRATES)
def test_no_files_or_folders_import_each_other(crate):
    assert imports(ROOT / crate / "src")
    assert circle(ROOT / crate / "src") is None


def test_the_routers_modules_import_downwards():
    modules = {path.stem for path in (ROOT / "router/src").iterdir()} - {"lib", "tests"}
    assert modules == set(ROUTER_LAYERS)
    assert upward(ROOT / "router/src", ROUTER_LAYERS) == set()


@pytest.mark.parametrize(
    ("low", "found"),
    [
        ("use crate::high::Top;", True),
        ("use crate::{Other, high::{inner::Deep as _}};", True),
        ("use crate::Top;", True),
        ("fn f() { super::high::inner::g() }", True),
        ('// use crate::Top;\nconst A: &str = "crate::Top";', False),
        ("pub(in crate::high) struct Bottom;", False),
    ],
)
def test_a_circle_is_found_however_it_is_spelt(tmp_path, low, found):
    (tmp_path / "high").mkdir()
    (tmp_path / "lib.rs").write_text("mod high; mod low; pub use high::Top;")
    (tmp_path / "high/mod.rs").write_text("mod inner; use crate::low::Bottom;")
    (tmp_path / "high/inner.rs").write_text("")
    (tmp_path / "low.rs").write_text(low)
    assert set(circle(tmp_path) or ()) == ({"high", "low"} if found else set())
    assert upward(tmp_path, ["high", "low"]) == ({("low", "high")} if found else set())
