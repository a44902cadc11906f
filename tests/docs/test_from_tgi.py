"""The page for TGI's users repeats limits from docs/backends.md, which is held to the code."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
DEFAULT_LLMAPI = "llmapi, 1.2 to late 1.3"
CAPABILITIES = {
    "best_of": "logprobs",
    "decoder_input_details": "prompt_logprobs",
    "frequency_penalty": "penalties",
    "grammar": "grammar",
    "repetition_penalty": "penalties",
    "seed": "seed",
    "temperature": "sampling",
    "top_k": "max_top_k",
    "top_n_tokens": "max_top_n",
    "typical_p": "typical_p",
}
"""By TGI's parameter."""


def table(page, first_heading):
    text = (DOCS / page).read_text().replace("`", "")
    lines = text[text.index(f"\n| {first_heading} |") + 1 :].split("\n\n")[0].splitlines()
    header, _, *rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_the_refusals_are_those_of_the_backends():
    offers = {list(row.values())[1]: row for row in table("backends.md", "Option")}
    rows = table("from-tgi.md", "Refused on llmapi")
    notes = {re.split("[ ,]", row["Refused on llmapi"])[0]: row["Notes"] for row in rows}
    for parameter, capability in CAPABILITIES.items():
        llmapi, executor = (
            offers[capability][backend] in ("no", "1,024")
            for backend in (DEFAULT_LLMAPI, "executor")
        )
        assert (parameter in notes) == llmapi, parameter
        assert ("On executor too" in notes.get(parameter, "")) == executor, parameter
