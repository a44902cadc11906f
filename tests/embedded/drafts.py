"""Random EAGLE-3 drafts on disk, with a reference made of transformers' Llama modules."""

import copy
import json

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama as llama


class Draft(nn.Module):
    def __init__(self, target_config, draft_vocab_size, aux_layers, flags):
        super().__init__()
        self.config = config = LlamaConfig(
            vocab_size=target_config.vocab_size,
            hidden_size=target_config.hidden_size,
            intermediate_size=128,
            num_hidden_layers=1,
            num_attention_heads=target_config.num_attention_heads,
            num_key_value_heads=target_config.num_key_value_heads,
            attn_implementation="eager",
        )
        self.aux_layers, self.flags, width = aux_layers, flags, config.hidden_size
        self.fc = nn.Linear(3 * width, width, bias=False)
        self.midlayer = layer = llama.LlamaDecoderLayer(config, 0)
        layer.hidden_norm = llama.LlamaRMSNorm(width)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, nn.Linear(2 * width, outputs, bias=False))
        if "norm_before_fc" in flags:
            self.input_norm = llama.LlamaRMSNorm(3 * width)
        if "fc_norm" in flags:
            self.fc_norm = nn.ModuleList(llama.LlamaRMSNorm(width) for _ in aux_layers)
        self.norm = llama.LlamaRMSNorm(width)
        self.lm_head = nn.Linear(width, draft_vocab_size, bias=False)
        kept = torch.randperm(config.vocab_size)[:draft_vocab_size].sort().values
        self.register_buffer("d2t", kept - torch.arange(draft_vocab_size))
        for parameter in self.requires_grad_(False).parameters():
            parameter.normal_(mean=float(parameter.dim() == 1), std=0.15)
            parameter.copy_(parameter.half())

    def propose(self, target, tokens, count):
        """The drafts after `tokens`, recomputed from the start with no cache."""
        states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        states = [states[layer] for layer in self.aux_layers]
        if "fc_norm" in self.flags:
            states = [norm(state) for norm, state in zip(self.fc_norm, states, strict=True)]
        states = torch.cat(states, dim=-1)
        hidden = self.fc(self.input_norm(states) if "norm_before_fc" in self.flags else states)
        following = list(tokens[1:])
        for _ in range(count):
            output = self._layer(target.model.embed_tokens(torch.tensor([following])), hidden)
            best = self.lm_head(self.norm(output))[0, -1].argmax()
            following.append(int(best + self.d2t[best]))
            output = self.norm(output) if "norm_output" in self.flags else output
            hidden = torch.cat([hidden, output[:, -1:]], dim=1)
        return following[-count:]

    def _layer(self, embedded, hidden):
        layer, length = self.midlayer, hidden.shape[1]
        normed = layer.hidden_norm(hidden)
        attended, _ = layer.self_attn(
            torch.cat([layer.input_layernorm(embedded), normed], dim=-1),
            llama.LlamaRotaryEmbedding(self.config)(hidden, torch.arange(length)[None]),
            torch.full((1, 1, length, length), -torch.inf).triu(1),
        )
        stream = attended + (normed if "norm_before_residual" in self.flags else hidden)
        return stream + layer.mlp(layer.post_attention_layernorm(stream))


def save_draft(folder, target_config, *, speculators=False, aux_layers=None, flags=()):
    """In float16, unlike any target here. `aux_layers` are layers that a state enters."""
    torch.manual_seed(1)
    layers = target_config.num_hidden_layers
    draft = Draft(target_config, 100, sorted(aux_layers or (2, layers // 2, layers - 3)), flags)
    tensors = {
        name.replace("midlayer.", "layers.0.") if speculators else name: (
            tensor.half() if tensor.is_floating_point() else tensor
        )
        for name, tensor in draft.state_dict().items()
    }
    decoder, key = copy.deepcopy(draft.config.to_dict()), "eagle_aux_hidden_state_layer_ids"
    config = {"draft_vocab_size": 100} | dict.fromkeys(flags, True)
    if speculators:
        config |= {
            "speculators_model_type": "eagle3",
            "transformer_layer_config": decoder,
            key: aux_layers,
        }
    else:
        config |= decoder | {
            "eagle_config": {key: aux_layers and [layer - 1 for layer in aux_layers]}
        }
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    draft.folder = folder
    return draft
