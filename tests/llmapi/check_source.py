"""Compares the stand-in `tensorrt_llm` with NVIDIA's source, which is read and never imported.

    python -m tests.llmapi.check_source <a checkout of TensorRT-LLM, or its site-packages>

The stand-in refuses every name that it lacks, so what passes the tests against it uses only the
classes, fields, defaults, methods and keywords that are found here.
"""

import ast
import dataclasses
import enum
import importlib
import inspect
import os
import re
import sys
import tempfile
from pathlib import Path

from tests.llmapi.environment import REPOSITORY, STAND_IN, declare_package
from tgi_trtllm._trt_engines.lora import LORA_MODULES

_MODULES = (
    "llmapi/llm.py",
    "llmapi/llm_args.py",
    "sampling_params.py",
    "builder.py",
    "plugin/plugin.py",
    "models/modeling_utils.py",
    "quantization/mode.py",
    "executor/result.py",
    "executor/utils.py",
    "executor/request.py",
    "lora_helper.py",
)
_OF_IMAGES = (
    ("inputs/data.py", "multi_modal_data:"),
    ("inputs/registry.py", "input_processor.multimodal_hashing_supported = False"),
    ("_torch/models/modeling_qwen3vl.py", '"image": "<|vision_start|><|image_pad|><|vision_end|>"'),
    ("_torch/models/modeling_qwen3vl.py", "self.get_vocab_size() + 1"),
    ("_torch/models/modeling_gemma3vl.py", '"image": "<start_of_image>"'),
    ("_torch/models/modeling_gemma3vl.py", '"FLASHINFER" if name == "text_config"'),
)
_UNKNOWN = object()


class Source:
    def __init__(self, package):
        self.package = package
        trees = [ast.parse(self.text(name)) for name in _MODULES if (package / name).exists()]
        nodes = (node for tree in trees for node in tree.body)
        self.classes = {node.name: node for node in nodes if isinstance(node, ast.ClassDef)}

    def text(self, name):
        return (self.package / name).read_text()

    def exports(self):
        tree = ast.parse(self.text("llmapi/__init__.py"))
        imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
        return {alias.asname or alias.name for node in imports for alias in node.names}

    def members(self, name):
        """Fields with their defaults, methods, and what is assigned to `self`, with the bases'."""
        members = {}
        node = self.classes.get(name)
        for base in node.bases if node else ():
            members |= self.members(ast.unparse(base))
        for statement in node.body if node else ():
            if isinstance(statement, ast.AnnAssign):
                members[statement.target.id] = _default(statement.value)
            elif isinstance(statement, ast.Assign):
                members[ast.unparse(statement.targets[0])] = _UNKNOWN
            elif isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
                members[statement.name] = statement
                for target in re.findall(r"self\.(\w+) = ", ast.unparse(statement)):
                    members.setdefault(target, _UNKNOWN)
        return members


def _default(node):
    if isinstance(node, ast.Call):
        given = [keyword.value for keyword in node.keywords if keyword.arg == "default"]
        node = next(iter(given), None)
    return node.value if isinstance(node, ast.Constant) else _UNKNOWN


def _fields(kind):
    """The stand-in's fields, with the defaults that are plain values."""
    if issubclass(kind, enum.Enum):
        defaults = dict.fromkeys(kind.__members__, _UNKNOWN)
    elif dataclasses.is_dataclass(kind):
        defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    elif hasattr(kind, "model_fields"):
        defaults = {name: field.default for name, field in kind.model_fields.items()}
    else:  # A plain class: what it assigns to `self`.
        assigned = re.findall(r"self\.([a-z]\w*) =", inspect.getsource(kind))
        defaults = dict.fromkeys(assigned, _UNKNOWN)
    plain = (bool, int, float, str, type(None))
    return {name: d if isinstance(d, plain) else _UNKNOWN for name, d in defaults.items()}


def compare(kind, name, source):
    """Yields each claim that the stand-in's class makes, and whether the source agrees."""
    yield f"class {name}", name in source.classes
    members = source.members(name)
    for field, default in _fields(kind).items():
        yield f"{name}.{field}", field in members
        theirs = members.get(field, _UNKNOWN)
        if _UNKNOWN not in (default, theirs) and not isinstance(theirs, ast.AST):
            yield f"{name}.{field} = {default!r} (the source has {theirs!r})", default == theirs
    for method, function in vars(kind).items():
        public = not method.startswith("_") or method in ("__aiter__", "__anext__")
        if not inspect.isfunction(function) or not (public or name.endswith("LLM")):
            continue
        if method.startswith("_") and not method.endswith("__"):
            continue
        theirs = members.get(method)
        yield f"{name}.{method}()", isinstance(theirs, ast.AST)
        if isinstance(theirs, ast.AST):
            known = {
                argument.arg for argument in ast.walk(theirs.args) if isinstance(argument, ast.arg)
            }
            for parameter in inspect.signature(function).parameters:
                yield f"{name}.{method}({parameter})", parameter in known


def claims(source):
    api = importlib.import_module("tensorrt_llm.llmapi")
    release = importlib.import_module("tensorrt_llm._stand_in_release")
    exported = {name: kind for name, kind in vars(api).items() if inspect.isclass(kind)}
    for name in exported:
        yield f"tensorrt_llm.llmapi.{name}", name in source.exports()
    classes = {**exported, "Logprob": api.result.Logprob}
    classes |= {name: getattr(api.llm_args, name) for name in ("LoraConfig", "PeftCacheConfig")}
    for module in LORA_MODULES:
        name, leaf = module.name, module.path.rpartition(".")[2]
        yield f"{name} is {leaf}", f'"{name}": "{leaf}"' in source.text("lora_helper.py")
        yield f"{name} is {module.id}", f'"{name}": {module.id},' in source.text("lora_manager.py")
    if not release.LATE:
        alias = "import _TrtLLM as LLM" in source.text("_tensorrt_engine/__init__.py")
        yield "tensorrt_llm._tensorrt_engine.LLM", alias
        builder = importlib.import_module("tensorrt_llm._tensorrt_engine")
        classes |= {name: getattr(api.llm_args, name) for name in ("TrtLlmArgs", "PluginConfig")}
        classes["_TrtLLM"] = builder.LLM
        yield "TRTLLMSampler", "TRTLLMSampler" in source.members("SamplerType")
        yield (
            "the message for an unknown model",
            "not supported in TRT-LLM" in source.text("models/automodel.py"),
        )
    models = "".join(path.read_text() for path in source.package.glob("_torch/models/*.py"))
    for name in importlib.import_module("tensorrt_llm._torch.models").MODEL_CLASS_MAPPING:
        yield f"the architecture {name}", f'register_auto_model("{name}")' in models
    for path, text in _OF_IMAGES:
        yield f"{path} has {text}", text in source.text(path)
    for name, kind in classes.items():
        yield from compare(kind, name, source)

    # The statistics are dicts, whose keys are the members of C++ structures.
    header = source.package.parent / "cpp/include/tensorrt_llm/executor/types.h"
    if header.exists():
        reader = REPOSITORY / "python/tgi_trtllm/_backends/llmapi/statistics.py"
        for key in sorted(set(re.findall(r'"([a-z]+[A-Z]\w+)"', reader.read_text()))):
            yield f"the statistic {key}", bool(re.search(rf"\b{key};", header.read_text()))


def main(folder):
    package = Path(folder, "tensorrt_llm")
    if not (package / "version.py").exists():
        sys.exit(f"{folder} holds no tensorrt_llm/version.py.\n\n{__doc__}")
    version = re.search(r'__version__ = "(.+)"', (package / "version.py").read_text())[1]
    with tempfile.TemporaryDirectory() as installed:
        declare_package(installed, "tensorrt_llm", version)
        sys.path[:0] = [installed, os.fspath(STAND_IN)]
        results = dict(claims(Source(package)))
    wrong = [claim for claim, holds in results.items() if not holds]
    for claim in wrong:
        print(f"Not in TensorRT-LLM {version}: {claim}")
    print(f"{len(results) - len(wrong)} of {len(results)} claims hold in TensorRT-LLM {version}.")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__))
