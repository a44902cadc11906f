"""The models and flags that servers are started with. A test names its own in `with_setups`.

Without a GPU, all but `Default` use small random models.
"""

from functools import cached_property

import pytest

from tests.conformance.client import API_KEY
from tests.conformance.oracle import ImageOracle, Oracle
from tests.embedded.checkpoints import edit_config, save_random
from tests.support.models import copy_tokenizer, model_folder
from tests.trt_engines.folders import WITH_LORA

with_setups = pytest.mark.setups.with_args


class Default:
    backends = ("embedded", "executor", "executor-2-ranks", "llmapi")
    slow_backends = ("embedded-2-ranks", "llmapi-late")
    model_option = "--conformance-model"
    """Names the model under `--conformance`. With None, the setup is only for the stand-ins."""
    flags = ()
    engine = {}  # noqa: RUF012
    """How the stand-in Executor's engine was built."""

    def __init__(self, scratch, tolerance, folder=None):
        self.scratch, self.tolerance = scratch, tolerance
        self.folder = folder or self.make_model(scratch / "model")

    def make_model(self, folder):
        return model_folder()

    @cached_property
    def oracle(self):
        return Oracle.load(self.folder, self.tolerance)


class _Small(Default):
    def make_model(self, folder):
        save_random(folder, "llama", vocab_size=49152, num_hidden_layers=2)
        return copy_tokenizer(folder)


class Crowded(_Small):
    """Has adapters and a host tier, and too little room for adapters, prefixes and requests."""

    backends = ("embedded", "executor", "llmapi-late")
    slow_backends = ("executor-2-ranks", "llmapi")
    engine = WITH_LORA
    BATCH, REQUESTS, CACHE_TOKENS = 8, 512, 1024

    @cached_property
    def adapters(self):
        """By name, what each adds to the weights. More than twice `--max-loras` have the full rank,
        which would overfill TensorRT-LLM's cache of them."""
        from tests.conformance.adapters import save_partial, save_whole

        model = self.oracle.model
        whole = {name: save_whole(self.scratch / name, model, ord(name)) for name in "abcde"}
        return whole | {"partial": save_partial(self.scratch / "partial", model)}

    @property
    def flags(self):
        return [
            *("--lora-adapters", ",".join(f"{n}={self.scratch / n}" for n in self.adapters)),
            *("--max-loras", 2, "--max-lora-rank", 8),
            *("--allow-runtime-lora-updating", "--api-key", API_KEY),
            *("--host-cache-gib", 0.25, "--max-batch-total-tokens", self.CACHE_TOKENS),
            *("--max-batch-size", self.BATCH, "--max-total-tokens", 512),
            *("--max-concurrent-requests", self.REQUESTS),
        ]


class ScoringEngine(_Small):
    backends, slow_backends = (), ("executor",)
    model_option = None
    engine = {"gather_context_logits": True}  # noqa: RUF012


class NGrams(_Small):
    backends, slow_backends = (), ("embedded",)
    flags = ("--speculate", 3)


class Mtp(NGrams):
    """The stand-in goes by the configuration, and reads no MTP layer."""

    slow_backends = ("llmapi",)
    model_option = None

    def make_model(self, folder):
        edit_config(super().make_model(folder), num_nextn_predict_layers=1)
        return folder


class Qwen3Vl(Default):
    backends, slow_backends = (), ("embedded", "llmapi", "llmapi-late")
    model_option = "--conformance-vision-model"
    flags = ("--max-total-tokens", 1024)
    family, processor = "qwen3-vl", None

    def make_model(self, folder):
        from tests.images.checkpoints import save_checkpoint

        _, self.processor = save_checkpoint(folder, self.family)
        return folder

    @cached_property
    def oracle(self):
        return ImageOracle(self.folder, self.processor, self.tolerance)


class Gemma3(Qwen3Vl):
    slow_backends = ("llmapi-candidate",)
    model_option = None
    family = "gemma3"
