"""An engine does not hold its model's sliding windows, so they are recorded and passed on."""

import json

import pytest
import torch

from tests.embedded.checkpoints import save_random
from tests.executor.stand_in import adapter
from tests.trt_engines.folders import write_engine
from tgi_trtllm import LLM, SamplingParams
from tgi_trtllm._errors import UserError
from tgi_trtllm._model.model import Model
from tgi_trtllm._options import BackendOptions
from tgi_trtllm._trt_engines.checks import check_engine
from tgi_trtllm._trt_engines.engine import TrtEngine
from tgi_trtllm._trt_engines.manifest import MANIFEST_FILE
from tgi_trtllm._trt_engines.windows import checkpoint_windows

pytestmark = pytest.mark.usefixtures("library")


@pytest.mark.parametrize(
    ("config", "windows"),
    [
        ({"model_type": "mistral"}, (4096,)),
        ({"model_type": "mistral", "sliding_window": None}, ()),
        ({"model_type": "phi3", "sliding_window": 2047}, (2047,)),
        ({"model_type": "gemma2"}, (4096, None)),
        ({"model_type": "gemma3_text", "sliding_window": 512}, (*[512] * 5, None)),
        ({"model_type": "qwen2", "sliding_window": 4096, "use_sliding_window": False}, ()),
        ({"model_type": "llama", "sliding_window": 4096}, ()),
        ({"model_type": "unheard_of", "sliding_window": 64}, (64,)),
    ],
)
def test_windows_are_those_of_transformers(config, windows):
    assert checkpoint_windows(config) == windows


@pytest.mark.parametrize("variant", ["mistral", "qwen2"])
def test_answers_hold_past_the_window(command, write_tokenizer, monkeypatch, tmp_path, variant):
    reference = save_random(write_tokenizer(tmp_path / "model"), variant)
    command(
        "build-engine",
        "--model-id",
        tmp_path / "model",
        "-o",
        tmp_path / "engine",
        "--max-batch-size",
        2,
    )
    monkeypatch.setenv("TGI_TRTLLM_ADAPTER", str(adapter()))
    prompt = list(range(60))
    with LLM(str(tmp_path / "engine")) as llm:
        [result] = llm.generate(
            [prompt], SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)
        )
    ids = result.outputs[0].token_ids
    assert ids == reference(torch.tensor([prompt + ids])).logits[0, 59:-1].argmax(-1).tolist()


def check(folder, tokenizer, **options):
    model = Model(str(folder), "engine", folder, {}, tokenizer, {})
    return check_engine(model, BackendOptions(**options))[1]


def test_an_older_manifest_gains_them_without_a_build(command, write_checkpoint, tmp_path, caplog):
    checkpoint = write_checkpoint(model_type="mistral", architectures=["MistralForCausalLM"])
    build = ("build-engine", "--model-id", checkpoint, "-o", engine := tmp_path / "engine")
    command(*build)
    manifest = json.loads((engine / MANIFEST_FILE).read_text())
    assert manifest.pop("attention_windows") == [4096]
    (engine / MANIFEST_FILE).write_text(json.dumps(manifest))
    check(engine, checkpoint)
    assert "does not record whether its model has a sliding window" in caplog.text
    assert "holds this engine already" in command(*build)[1]
    assert TrtEngine.read(engine).attention_windows == (4096,)


def test_stages_cannot_mix_windows(write_checkpoint, use_gpus, tmp_path):
    use_gpus("9.0", "9.0")
    checkpoint = write_checkpoint(architectures=["Gemma2ForCausalLM"], max_position_embeddings=8192)
    assert check(write_engine(tmp_path / "one", checkpoint), checkpoint).max_total_tokens == 8192
    stages = write_engine(tmp_path / "two", checkpoint, pp_size=2)
    assert check(stages, checkpoint).max_total_tokens == 4096
    with pytest.raises(UserError, match="may have 4096 tokens"):
        check(stages, checkpoint, max_total_tokens=5000)
