"""What to run and how, checked once for the commands and for the Python API."""

import difflib
import os
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from tgi_trtllm._errors import UserError
from tgi_trtllm._options.adapters import parse_adapters
from tgi_trtllm._options.backend import BackendKeywords, BackendName, BackendOptions
from tgi_trtllm._options.flag import BACKEND, Flag, checked, flags_of, json_object
from tgi_trtllm._options.images import ImageKeywords, ImageOptions
from tgi_trtllm._options.model import ModelKeywords, ModelOptions

BackendChoice = Literal["auto"] | BackendName

BACKEND_FLAGS = (*flags_of(BackendOptions), "draft_model_id")
"""The flags that a backend must list in order to be given them."""
LORA_FLAGS = ("lora_adapters", "enable_lora", "max_loras", "max_lora_rank")


@dataclass(frozen=True)
class RuntimeOptions:
    model: ModelOptions
    backend: Annotated[
        BackendChoice,
        Flag("What runs the model.", BACKEND, default_text="`auto`"),
    ]
    backend_options: BackendOptions
    # The router declares the flag of the same name.
    watchdog_timeout: Annotated[float | None, Flag("", minimum=0)] = None
    images: ImageOptions = field(default_factory=ImageOptions)

    @classmethod
    def of(cls, model_id: str | os.PathLike[str], /, **keywords: Any) -> "RuntimeOptions":
        """Takes any of `KEYWORDS`. None means the default."""
        for name in keywords:
            if name not in KEYWORDS:
                raise _unknown_keyword(name)
        own = checked(flags_of(cls), keywords)
        backend = checked(flags_of(BackendOptions), keywords)
        if parse_adapters(backend.get("lora_adapters")):
            backend["enable_lora"] = True
        elif not backend.get("enable_lora"):  # vLLM's command lines may size what they leave off.
            backend = {name: value for name, value in backend.items() if name not in LORA_FLAGS}
        images = ImageOptions(**checked(flags_of(ImageOptions), keywords))
        if not images.max_images:
            backend["language_model_only"] = True
        return cls(
            ModelOptions(**checked(flags_of(ModelOptions), {**keywords, "model_id": model_id})),
            own.get("backend", "auto"),
            BackendOptions(**backend),
            own.get("watchdog_timeout"),
            images,
        )

    def backend_flags_set(self) -> list[str]:
        """Those of `BACKEND_FLAGS` that differ from their defaults."""
        values = vars(self.model) | vars(self.backend_options)
        return [
            name for name in BACKEND_FLAGS if values[name] not in (RUNTIME_FLAGS[name].default, "")
        ]

    def __post_init__(self) -> None:
        options = self.backend_options
        if not self.model.model_id.strip():
            raise UserError("--model-id is empty. Give a Hub id or a folder.")
        inputs, total = options.max_input_tokens, options.max_total_tokens
        if total is not None and total <= (inputs or 1):
            raise UserError(
                f"--max-total-tokens ({total}) must be more than --max-input-tokens "
                f"({inputs or 'at least 1'}), to leave room for an answer."
            )
        if options.host_cache_gib and not options.prefix_caching:
            raise UserError("--host-cache-gib holds prefixes, and --no-prefix-caching keeps none.")
        json_object("--mm-processor-kwargs", options.mm_processor_kwargs)
        if self.model.draft_model_id and not options.speculate:
            raise UserError("--draft-model-id needs --speculate, such as --speculate 3.")


RUNTIME_FLAGS = {
    name: flag
    for options in (RuntimeOptions, ModelOptions, BackendOptions, ImageOptions)
    for name, flag in flags_of(options).items()
}
KEYWORDS = RUNTIME_FLAGS.keys() - {"model_id"}


class EngineOptions(ModelKeywords, BackendKeywords, ImageKeywords, total=False):
    """Each means what the flag of the same name does."""

    backend: BackendChoice
    watchdog_timeout: float


def _unknown_keyword(name: str) -> UserError:
    close = [flag.name for flag in RUNTIME_FLAGS.values() if flag.vllm_keyword == name]
    close += difflib.get_close_matches(name, KEYWORDS, n=1, cutoff=0.8)
    hint = f"Use `{close[0]}`." if close else f"The choices: {', '.join(sorted(KEYWORDS))}."
    return UserError(f"`{name}` is not an option of the engine. {hint}")
