"""Where a model's files come from."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypedDict

from tgi_trtllm._options.flag import BACKEND, MODEL, Flag


@dataclass(frozen=True)
class ModelOptions:
    model_id: Annotated[
        str,
        Flag(
            "A Hub id, a checkpoint or engine folder, or the `s3://` prefix of an engine.",
            MODEL,
            metavar="MODEL",
            other_variables=["HF_MODEL_ID"],
        ),
    ]
    revision: Annotated[
        str | None,
        Flag(
            "A branch, tag or commit. If the model is a folder, it applies to `--tokenizer-name`.",
            MODEL,
            default_text="`main`",
            other_variables=["HF_MODEL_REVISION"],
        ),
    ] = None
    tokenizer_name: Annotated[
        str | None,
        Flag(
            "A Hub id or a folder.",
            MODEL,
            metavar="MODEL",
            default_text="the model's",
            vllm_keyword="tokenizer",
        ),
    ] = None
    tokenizer_config_path: Annotated[
        Path | None, Flag("A file that replaces `tokenizer_config.json`.", MODEL)
    ] = None
    chat_template: Annotated[
        str | None,
        Flag(
            "A Jinja file, the template's text, or the name of one of the model's templates.",
            MODEL,
            default_text="the model's",
        ),
    ] = None
    draft_model_id: Annotated[
        str | None,
        Flag("An EAGLE-3 checkpoint for `--speculate`: a Hub id or a folder.", BACKEND, "MODEL"),
    ] = None


class ModelKeywords(TypedDict, total=False):
    """The fields above as keywords of `LLM`, for type checkers."""

    # Begin generated: keywords (`make options`)
    revision: str
    tokenizer_name: str
    tokenizer_config_path: str | os.PathLike[str]
    chat_template: str
    draft_model_id: str
    # End generated
