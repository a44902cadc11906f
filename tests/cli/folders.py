"""Small model folders, and what the router would be told of them."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tgi_trtllm._model.description import describe
from tgi_trtllm._model.resolve import resolve_checkpoint
from tgi_trtllm._options import ModelOptions

CORPUS = [
    "The ferry leaves at 12:45,  and the harbour closes at 1900.",
    "Steps:\n\n1. Name a river.\n\n2. Name a boat that sails on the river.",
    "A whale is 鲸鱼, and the café sells tea.",
]
SPECIAL = ["<unk>", "<s>", "</s>", "<end>"]


def tokenizer_json(add_bos=False):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    if add_bos:
        template = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
        tokenizer.post_processor = template
    return json.loads(tokenizer.to_str())


def model_files(**changes):
    """File contents by name. In `changes`, `_json` stands for `.json`, and None removes a file."""
    files = {
        "config.json": {"model_type": "llama", "max_position_embeddings": 512},
        "tokenizer.json": tokenizer_json(),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "</s>",
        },
    }
    files |= {name.replace("_json", ".json"): content for name, content in changes.items()}
    return {name: _encode(content) for name, content in files.items() if content is not None}


def write_model(folder, **changes):
    for name, data in model_files(**changes).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def described(folder, trust_remote_code=False, **options):
    options = ModelOptions(str(folder), **options)
    model = resolve_checkpoint(options, weights=False, trust_remote_code=trust_remote_code)
    return describe(model, options, trust_remote_code=trust_remote_code)


def _encode(content):
    if isinstance(content, bytes):
        return content
    return (content if isinstance(content, str) else json.dumps(content, indent=1)).encode()
