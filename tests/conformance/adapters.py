"""Random adapters that change a model's answers, and do not turn them into noise."""

from safetensors.torch import load_file, save_file

from tests.embedded.adapters import linear_shapes, save_adapter


def save_whole(folder, model, seed):
    """On every linear layer. Returns what is added to each weight."""
    return _save(folder, model, linear_shapes(model), rank=8, seed=seed)


def save_partial(folder, model):
    """On two modules, one with an alpha of its own, which TensorRT-LLM's reader would pass over."""
    shapes = {n: s for n, s in linear_shapes(model).items() if n.endswith(("v_proj", "gate_proj"))}
    factors = _save(folder, model, shapes, rank=3, alpha_pattern={"gate_proj": 24})
    return {name: (b * (4 if "gate" in name else 1), a) for name, (b, a) in factors.items()}


def _save(folder, model, shapes, **settings):
    """In bfloat16, which an engine takes as it is."""
    spread = model.get_submodule(next(iter(shapes))).weight.std().item()
    factors = save_adapter(folder, shapes, std=(spread / 40) ** 0.5, **settings)
    path = folder / "adapter_model.safetensors"
    save_file({name: tensor.bfloat16() for name, tensor in load_file(path).items()}, path)
    return {name: [one.bfloat16().float() for one in pair] for name, pair in factors.items()}
