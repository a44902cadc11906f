"""Parses the file of `--llmapi-options`, which is JSON or YAML."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from tgi_trtllm._errors import UserError
from tgi_trtllm._model.files import read_text


def parse_options_file(path: Path) -> Any:
    text = read_text(path)
    try:
        try:  # PyYAML refuses JSON that is indented with tabs.
            return json.loads(text, object_pairs_hook=_json_object)
        except json.JSONDecodeError:
            return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is neither YAML nor JSON: {error}") from error
    except _RepeatedKey as key:
        raise UserError(f"{path} sets {key} twice. Merge the two, or delete one.") from None


class _RepeatedKey(Exception):
    """Both parsers would keep the last value, and drop the first in silence."""


def _require_distinct(keys: Iterable[str]) -> None:
    for key, count in Counter(keys).items():
        if count > 1:
            raise _RepeatedKey(key)


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    _require_distinct(key for key, _ in pairs)
    return dict(pairs)


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    def compose_mapping_node(self, anchor: str | None) -> Any:
        node = super().compose_mapping_node(anchor)
        _require_distinct(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return node


# PyYAML follows YAML 1.1, where `1e-1` is text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
)
