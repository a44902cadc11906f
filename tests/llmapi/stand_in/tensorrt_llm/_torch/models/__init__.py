"""Some of the architectures, registered as in the library. These have no local attention there."""

MODEL_CLASS_MAPPING = {}


def register_auto_model(name):
    return lambda kind: MODEL_CLASS_MAPPING.setdefault(name, kind)


@register_auto_model("Gemma3ForConditionalGeneration")
@register_auto_model("LlamaForCausalLM")
@register_auto_model("MistralForCausalLM")
@register_auto_model("Qwen2ForCausalLM")
@register_auto_model("Qwen3ForCausalLM")
@register_auto_model("Qwen3NextForCausalLM")
@register_auto_model("Qwen3VLForConditionalGeneration")
class Model:
    pass
