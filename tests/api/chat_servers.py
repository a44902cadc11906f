"""Servers whose templates are our own, and what their tests share."""

import json
import shutil
from pathlib import Path

from transformers import AutoTokenizer

from tests.support.models import copy_tokenizer, model_folder
from tests.support.server import Server

TEMPLATES = Path(__file__).parent / "templates"
# Special tokens that the default tokenizer has to spare, and the markers that they become.
MARKERS = {
    "<repo_name>": "<tool_call>",
    "<reponame>": "</tool_call>",
    "<file_sep>": "<think>",
    "<filename>": "</think>",
}

BOOK = {
    "type": "object",
    "properties": {"title": {"type": "string", "enum": ["Emma", "Ulysses"]}},
    "required": ["title"],
}
FIND_BOOK = {"name": "find_book", "description": "Finds a book.", "parameters": BOOK}
# What the scripted server answers when it is the last message.
SCRIPT = (
    "<think>\nTwo books.\n</think>\n\nLooking.\n"
    '<tool_call>\n{"name": "find_book", "arguments": {"title": "Emma"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "find_book", "arguments": {"title": "鲸"}}\n</tool_call>'
)
SCRIPTED_ARGUMENTS = [{"title": "Emma"}, {"title": "鲸"}]
# A tool loop in the shape that transformers takes.
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Find Emma."},
    {
        "role": "assistant",
        "content": "Looking.",
        "reasoning_content": "A book.",
        "tool_calls": [
            {
                "id": "c1",
                "type": "function",
                "function": {"name": "find_book", "arguments": {"title": "Emma"}},
            }
        ],
    },
    {"role": "tool", "content": "Shelf 4", "tool_call_id": "c1"},
    {"role": "user", "content": "Thanks."},
]


def marked_model(folder):
    """A model folder with no weights, whose tokenizer has the markers."""
    copy_tokenizer(folder)
    shutil.copyfile(model_folder() / "config.json", folder / "config.json")
    for path in folder.glob("tokenizer*.json"):
        text = path.read_text(encoding="utf-8")
        for spare, marker in MARKERS.items():
            text = text.replace(spare, marker)
        path.write_text(text, encoding="utf-8")
    return folder


class TemplateServer(Server):
    """The synthetic backend behind the given templates, with transformers' tokenizer for them."""

    def __init__(self, folder, **templates):
        path = marked_model(folder) / "tokenizer_config.json"
        named = [
            {"name": name, "template": (TEMPLATES / file).read_text(encoding="utf-8")}
            for name, file in templates.items()
        ]
        path.write_text(json.dumps(json.loads(path.read_bytes()) | {"chat_template": named}))
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        super().__init__("--model-id", folder, "--backend", "synthetic")

    def echo_of(self, messages, **options):
        """The length of transformers' prompt, and the answer that repeats all of it."""
        ids = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False, **options
        )
        return len(ids), self.tokenizer.decode(ids, skip_special_tokens=True)
