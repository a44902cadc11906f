"""The table in docs/backends.md is what each backend and release declares."""

import pytest

from tests.llmapi.environment import REPOSITORY
from tests.trt_engines.folders import write_engine
from tgi_trtllm._backends.embedded import backend as embedded
from tgi_trtllm._backends.executor import settings
from tgi_trtllm._trt_engines.engine import TrtEngine

TORCH_SAMPLER = "sampler_type: TorchSampler"


def column(heading):
    lines = (REPOSITORY / "docs/backends.md").read_text().split("\n| Option |")[1].split("\n\n")[0]
    header, _, *rows = [
        [cell.strip().replace("`", "") for cell in line.strip("|").split("|")]
        for line in f"Option |{lines}".splitlines()
    ]
    return {row[1]: row[header.index(heading)] for row in rows}


def assert_documented(heading, declared):
    documented = column(heading)
    # These are text models. The conformance suite has the others.
    assert (documented.pop("images") == "no") == (heading == "executor")
    assert documented.pop("max_top_k") == (
        f"{declared.max_top_k:,}" if declared.max_top_k else "any"
    )
    del documented["grammar"]  # A backend declares it by giving a check.
    assert documented.pop("max_top_n") == str(declared.max_top_n or "no")
    assert {name for name, cell in documented.items() if cell != "no"} == set(declared.options)


def test_embedded():
    assert_documented("embedded", embedded.capabilities("native", adapters=True))


def test_executor(tiny, tmp_path):
    engine = TrtEngine.read(write_engine(tmp_path, tiny[0], gather_context_logits=True))
    declared = settings.capabilities(engine, adapters=True)
    assert_documented("executor", declared)
    assert declared.grammar_excludes_typical_p


@pytest.mark.parametrize(
    ("heading", "release", "file"),
    [
        ("llmapi, 1.2 to late 1.3", "1.2.1", None),
        ("llmapi, 1.2 to late 1.3", "1.3.0rc3", None),
        ("llmapi 1.2, PyTorch sampler", "1.2.1", TORCH_SAMPLER),
        ("llmapi 1.3 candidates, PyTorch sampler", "1.3.0rc3", TORCH_SAMPLER),
        ("llmapi from late 1.3", "1.3.0", None),
    ],
)
def test_llmapi(start, heading, release, file):
    declared = start(release, file=file, enable_lora=True).capabilities
    assert_documented(heading, declared)
    assert declared.grammar_excludes_typical_p
