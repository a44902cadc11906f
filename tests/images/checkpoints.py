"""The engine's small checkpoints that take images, with a tokenizer, a template and a processor."""

import inspect
import io
import json
from base64 import b64encode

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.embedded.vision import BEGIN, END, IMAGE, PAD, save_vision_model
from tests.support.templates import real_template

_BOS, _EOS = 203, 204
_QWEN = (
    "Qwen3VLProcessor",
    {IMAGE: "<|image_pad|>", BEGIN: "<|vision_start|>", END: "<|vision_end|>"},
    {"image_processor_type": "Qwen2VLImageProcessorFast", "patch_size": 4, "merge_size": 2}
    | {"size": {"shortest_edge": 16**2, "longest_edge": 64**2}},
    {},
)
# The processor's class, its special tokens, its image processor's settings and its own.
_PROCESSORS = {
    "idefics3": (
        "Idefics3Processor",
        {IMAGE: "<image>", BEGIN: "<fake_token_around_image>", END: "<end_of_utterance>"},
        {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 48}}
        | {"max_image_size": {"longest_edge": 24}},
        {"image_seq_len": 9},
    ),
    "gemma3": (
        "Gemma3Processor",
        {IMAGE: "<image_soft_token>", BEGIN: "<start_of_image>", END: "<end_of_image>"},
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 48, "width": 48}},
        {"image_seq_length": 36},
    ),
    "gemma4-moe": (
        "Gemma4Processor",
        {IMAGE: "<|image|>", BEGIN: "<|image>", END: "<image|>", 209: "<|video|>"},
        {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4}
        | {"pooling_kernel_size": 2, "max_soft_tokens": 70},
        {},
    ),
    "qwen3-vl": _QWEN,
    "qwen3.5": _QWEN,
}
_TEMPLATES = {"gemma4-moe": "gemma4", "qwen3-vl": "qwen3_vl", "qwen3.5": "qwen3_5_nothink"}
NAMES = list(_PROCESSORS)


def save_processor(folder, name):
    """Returns transformers' processor, as a reference. Its parts for video need torchvision."""
    kind, special, of_images, own = _PROCESSORS[name]
    folder.mkdir(exist_ok=True)
    _save_tokenizer(folder, special, is_gemma=name.startswith("gemma"))
    template = real_template(_TEMPLATES.get(name, name)).read_text()
    (folder / "chat_template.jinja").write_text(template)
    (folder / "preprocessor_config.json").write_text(json.dumps(of_images))
    (folder / "processor_config.json").write_text(json.dumps({"processor_class": kind, **own}))

    class Reference(getattr(transformers, kind)):
        def check_argument_for_proper_class(self, *_):
            pass

    absent = {"video_processor", "feature_extractor"} & inspect.signature(
        Reference
    ).parameters.keys()
    return Reference(
        image_processor=transformers.AutoImageProcessor.from_pretrained(folder),
        tokenizer=transformers.AutoTokenizer.from_pretrained(folder),
        chat_template=template,
        **dict.fromkeys(absent),
        **own,
    )


def save_checkpoint(folder, name):
    """Returns transformers' model and processor."""
    return save_vision_model(folder, name), save_processor(folder, name)


def _save_tokenizer(folder, special, is_gemma):
    """Of bytes. Two line breaks are one token, which an image's own may be half of."""
    split = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    text = "".join(map(chr, [9, 10, *range(32, 127)])) + "鲸"
    pieces = [*dict.fromkeys(split.pre_tokenize_str(text)[0][0]), "ĊĊ"]
    special = special | {_BOS: "<bos>", _EOS: "<eos>", PAD: "<pad>"}
    vocabulary = {f"<unused{id}>": id for id in range(len(pieces), 211) if id not in special}
    vocabulary |= {piece: id for id, piece in (*enumerate(pieces), *special.items())}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("Ċ", "Ċ")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = split, decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special.values()))
    config = {"tokenizer_class": "PreTrainedTokenizerFast"}
    config["model_input_names"] = ["input_ids", "attention_mask"]
    config |= {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}
    if is_gemma:
        tokenizer.post_processor = processors.TemplateProcessing(
            "<bos> $A", None, [("<bos>", _BOS)]
        )
        named = {"image_token": IMAGE, "boi_token": BEGIN, "eoi_token": END}
        named = {key: special[id] for key, id in named.items()}
        config["extra_special_tokens"] = named | {"boa_token": "<pad>", "eoa_token": "<pad>"}
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def picture(seed, size=(50, 30)):
    """Coloured noise."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def user(*parts):
    """A message in transformers' form, of texts and PIL images."""
    kinds = ["text" if isinstance(part, str) else "image" for part in parts]
    content = [{"type": kind, kind: part} for kind, part in zip(kinds, parts, strict=True)]
    return {"role": "user", "content": content}


def with_urls(messages):
    """Messages in transformers' form, as a server takes them."""

    def part(one):
        if "image" not in one:
            return one
        return {"type": "image", "url": f"data:;base64,{b64encode(saved(one['image'])).decode()}"}

    return [one | {"content": list(map(part, one["content"]))} for one in messages]


def inputs_of(processor, messages, **options):
    """What transformers gives its model for a chat."""
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    parts = [
        part for one in messages if isinstance(one["content"], list) for part in one["content"]
    ]
    images = [part["image"] for part in parts if part["type"] == "image"]
    return processor(
        text=[text],
        images=[images] if images else None,
        add_special_tokens=False,
        return_tensors="pt",
        **options,
    )


def greedy(model, inputs, count):
    """The ids that transformers generates, and their log probabilities."""
    output = model.generate(
        **inputs,
        do_sample=False,
        max_new_tokens=count,
        output_logits=True,
        return_dict_in_generate=True,
    )
    ids = output.sequences[0, inputs["input_ids"].shape[1] :]
    logprobs = torch.cat(output.logits).log_softmax(-1)
    return ids.tolist(), logprobs[range(len(ids)), ids].tolist()
