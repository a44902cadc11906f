"""Turns vLLM's flags into ours, into a line for the log, or into a refusal."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import click

from tgi_trtllm._cli.vllm.arguments import Argument, CommandLine
from tgi_trtllm._cli.vllm.flags import HARMLESS_VALUES, IGNORED, ONE, REFUSED, SEVERAL, SWITCH
from tgi_trtllm._errors import UserError
from tgi_trtllm._options.flag import LARGEST_COUNT, json_object

_CHECKPOINT_FORMATS = re.compile(
    r"(auto_)?(awq|gptq)(_marlin)?|modelopt\w*|compressed-tensors|(gpt_oss_)?mxfp4|quark|inc"
    r"|fbgemm_fp8|deepseek_v4_fp8|w4afp8|moe_wna16"
)
"""Values of --quantization that only say how a checkpoint is stored."""
_ONLY_DEFAULT = "it asks for what this server does anyway"


class Translation:
    def __init__(self, line: CommandLine, options: Mapping[str, click.Option]) -> None:
        """`options` are the command's own, by each of their names."""
        self.words = list(line.unknown)
        """For click."""
        self.values: dict[str, Any] = {}
        """Values of the command that no words can give."""
        self.given = {argument.name: argument for argument in line.arguments}
        self._ignored: dict[str, list[str]] = defaultdict(list)
        self._refusals: list[str] = []
        for argument in line.arguments:
            option = options.get(argument.name)
            if self.given[argument.name] is argument or (option and option.multiple):
                self._translate(argument, option)
        self.words += ["--", *line.positional]

    def notes(self) -> list[str]:
        """One log line for each reason to ignore flags. Raises if any flag is refused."""
        if self._refusals:
            raise UserError("\n".join(self._refusals))
        return [f"Ignoring {', '.join(names)}: {why}" for why, names in self._ignored.items()]

    def use(self, name: str, *values: object) -> None:
        self.words += [word for value in values for word in (name, str(value))] or [name]

    def ignore(self, name: str, why: str) -> None:
        self._ignored[why].append(name)

    def refuse(self, name: str, instead: str) -> None:
        self._refusals.append(f"vLLM's {name} is not supported. {instead}")

    def value(self, name: str) -> str | None:
        return self.given[name].values[-1] if name in self.given else None

    def _translate(self, argument: Argument, option: click.Option | None) -> None:
        name = argument.name
        if name in TRANSLATED:
            TRANSLATED[name].translate(self, argument)
        elif name in IGNORED:
            self.ignore(argument.negative_name or name, IGNORED[name].text)
        elif option is not None:
            if argument.is_on:
                self.use(name, *argument.values)
            else:  # This also overrides the flag's variable.
                self.values[str(option.name)] = name in option.secondary_opts
        elif not argument.is_on:
            self.ignore(argument.negative_name or name, _ONLY_DEFAULT)
        elif argument.values and argument.values[-1] in HARMLESS_VALUES.get(name, ()):
            self.ignore(name, _ONLY_DEFAULT)
        else:
            self.refuse(name, REFUSED[name].text)


def _max_model_len(out: Translation, argument: Argument) -> None:
    if argument.values[-1].lower() not in ("auto", "-1"):
        out.use(argument.name, *argument.values)


def _max_logprobs(out: Translation, argument: Argument) -> None:
    count = argument.values[-1]
    out.use("--max-top-n-tokens", LARGEST_COUNT if count == "-1" else count)


def _max_tokenize_tokens(out: Translation, argument: Argument) -> None:
    count = argument.values[-1]
    out.use(argument.name, "0" if re.fullmatch(r"-\d+", count) else count)


def _quantization(out: Translation, argument: Argument) -> None:
    method = argument.values[-1]
    if method == "None" or _CHECKPOINT_FORMATS.fullmatch(method):
        out.ignore(argument.name, "a checkpoint tells how it is quantized")
    else:
        out.use("--quantize", "fp8" if method == "fp8_per_channel" else method)


def _load_format(out: Translation, argument: Argument) -> None:
    if argument.values[-1] == "dummy":
        out.use("--random-weights")
    else:
        out.ignore(argument.name, IGNORED["--config-format"].text)


def _served_model_name(out: Translation, argument: Argument) -> None:
    first, *others = dict.fromkeys(argument.values)
    out.use(argument.name, first)
    out.values["served_model_aliases"] = others or None


def _api_key(out: Translation, argument: Argument) -> None:
    out.use(argument.name, argument.values[0])
    if len(argument.values) > 1:
        out.refuse("--api-key with several keys", "Give one, or check them in a reverse proxy.")


def _hf_token(_out: Translation, argument: Argument) -> None:
    if argument.values and argument.values[-1].lower() not in ("true", "false"):
        os.environ["HF_TOKEN"] = argument.values[-1]


def _allowed_origins(out: Translation, argument: Argument) -> None:
    for text in argument.values:
        origins: Any = None
        with suppress(ValueError):
            origins = json.loads(text)
        for origin in origins if isinstance(origins, list) else [text]:
            out.use("--cors-allow-origin", origin)


def _otlp_traces_endpoint(out: Translation, argument: Argument) -> None:
    out.use("--otlp-endpoint", re.sub(r"^(grpc://|(?!\w+://))", "http://", argument.values[-1]))


def _other_revision(out: Translation, argument: Argument) -> None:
    if argument.values[-1] == (out.value("--revision") or "main"):
        out.ignore(argument.name, _ONLY_DEFAULT)
    else:
        instead = "All of a model's files come from --revision, and --tokenizer takes a folder."
        out.refuse(argument.name, instead)


def _structured_outputs_config(out: Translation, argument: Argument) -> None:
    settings = json_object(argument.name, argument.values[-1])
    harmless = ("backend", "reasoning_parser", "reasoning_parser_plugin")
    if others := [key for key, value in settings.items() if value and key not in harmless]:
        out.refuse(f"{argument.name}.{others[0]}", "Say in the schema what it must allow.")
    else:
        out.ignore(argument.name, "the backend chooses how to enforce a grammar")


def _speculation(out: Translation, argument: Argument) -> None:
    """Speculation changes no answer, so a method that we lack only costs speed."""
    names = ("--speculative-config", "--spec-method", "--spec-model", "--spec-tokens")
    if argument.name != next(name for name in names if name in out.given):
        return
    settings = json_object(names[0], out.value(names[0]))
    model = out.value("--spec-model") or settings.get("model")
    method = out.value("--spec-method") or settings.get("method")
    method = method or ("eagle3" if "eagle3" in str(model).lower() else model)
    own_head = str(method).endswith("mtp") and not model
    if not own_head and method not in ("ngram", "ngram_gpu", "[ngram]", "eagle3"):
        why = "the methods here are ngram, eagle3 and mtp, so the model runs without speculation"
        out.ignore(argument.name, why)
    elif method == "eagle3" and not model:
        raise UserError(f"{argument.name} needs the EAGLE-3 checkpoint as `model`.")
    elif (tokens := out.value("--spec-tokens") or settings.get("num_speculative_tokens")) is None:
        raise UserError(f"{argument.name} needs `num_speculative_tokens`, such as 3.")
    else:
        out.use("--speculate", tokens)
        if method == "eagle3":
            out.use("--draft-model-id", model)


def _lora_modules(out: Translation, argument: Argument) -> None:
    """Each is `name=path`, or a JSON object with those two keys."""
    entries = []
    for text in argument.values:
        if text.lstrip().startswith("{"):
            module = json_object(argument.name, text)
            text = f"{module.get('name') or ''}={module.get('path') or ''}"
        if "," in text:
            raise UserError(f"{argument.name} has {text!r}, but no name or path may hold a comma.")
        entries.append(text)
    out.values["lora_adapters"] = ",".join(filter(None, [out.value("--lora-adapters"), *entries]))


def _allowed_media_domains(out: Translation, argument: Argument) -> None:
    out.use(argument.name, ",".join(argument.values))


def _limit_mm_per_prompt(out: Translation, argument: Argument) -> None:
    """A JSON object, or in older recipes `image=2,video=0`."""
    text = argument.values[-1]
    if text.lstrip().startswith("{"):
        images = json_object(argument.name, text).get("image")
    else:
        images = dict(re.findall(r"(\w+)=([^,]*)", text)).get("image")
    if (count := images.get("count") if isinstance(images, dict) else images) is None:
        out.ignore(argument.name, IGNORED["--enable-mm-embeds"].text)
    else:
        out.use("--max-images", count)


def _enforce_eager(out: Translation, argument: Argument) -> None:
    out.use("--cuda-graphs", int(not argument.is_on))


def _enable_prefix_caching(out: Translation, argument: Argument) -> None:
    out.use("--prefix-caching" if argument.is_on else "--no-prefix-caching")


class _Translated(NamedTuple):
    translate: Callable[[Translation, Argument], None]
    takes: str = ONE


def _renamed(name: str) -> _Translated:
    return _Translated(lambda out, argument: out.use(name, *argument.values))


TRANSLATED = {
    "--allowed-media-domains": _Translated(_allowed_media_domains, SEVERAL),
    "--allowed-origins": _Translated(_allowed_origins),
    "--api-key": _Translated(_api_key, SEVERAL),
    "--code-revision": _Translated(_other_revision),
    "--enable-prefix-caching": _Translated(_enable_prefix_caching, SWITCH),
    "--enforce-eager": _Translated(_enforce_eager, SWITCH),
    "--hf-token": _Translated(_hf_token),
    "--limit-mm-per-prompt": _Translated(_limit_mm_per_prompt),
    "--load-format": _Translated(_load_format),
    "--lora-modules": _Translated(_lora_modules, SEVERAL),
    "--max-logprobs": _Translated(_max_logprobs),
    "--max-model-len": _Translated(_max_model_len),
    "--max-tokenize-tokens": _Translated(_max_tokenize_tokens),
    "--model": _renamed("--model-id"),
    "--otlp-traces-endpoint": _Translated(_otlp_traces_endpoint),
    "--quantization": _Translated(_quantization),
    "--served-model-name": _Translated(_served_model_name, SEVERAL),
    "--shutdown-timeout": _renamed("--graceful-termination-timeout"),
    "--spec-method": _Translated(_speculation),
    "--spec-model": _Translated(_speculation),
    "--spec-tokens": _Translated(_speculation),
    "--speculative-config": _Translated(_speculation),
    "--structured-outputs-config": _Translated(_structured_outputs_config),
    "--tokenizer-revision": _Translated(_other_revision),
}
"""Those that need more than another name. That is declared with our flag, as `vllm_keyword`."""
