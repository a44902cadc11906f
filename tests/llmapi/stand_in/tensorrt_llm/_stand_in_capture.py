"""The library's mode that saves hidden states, around transformers' model."""

import asyncio
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from tensorrt_llm._stand_in_release import fault
from tensorrt_llm._stand_in_worker import Response
from tensorrt_llm.llmapi.result import RequestError, RequestOutput


class SavingWorker:
    def __init__(self, args):
        # The library reads a prompt's states from the start of one step's, whatever that holds.
        assert not args.enable_chunked_prefill and not args.kv_cache_config.enable_block_reuse
        self._config = args.speculative_config
        self._longest = args.max_seq_len
        self._model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).model
        self._count, self._unwritten = 0, []
        self.is_shut_down = False

    def submit(self, prompt, parameters, salt, lora, priority):
        result = RequestOutput(parameters, abort=None)
        if fault() == "hang":
            return result
        response = Response(tokens=[0], finish_reason="length")
        if fault() or len(prompt.ids) >= self._longest:
            response = RequestError("CUDA error: an illegal memory access")
        else:
            self._save(torch.tensor(prompt.ids))
        asyncio.get_running_loop().call_soon(result._responses.put_nowait, response)
        return result

    def shut_down(self):
        self.is_shut_down = True

    @torch.no_grad()
    def _save(self, ids):
        config, produced = self._config, []

        def keep(module, inputs, output):
            produced.append(output[0])

        layers = sorted(config.eagle3_layers_to_capture - {-1})
        hooks = [self._model.layers[layer].register_forward_hook(keep) for layer in layers]
        final = self._model(ids[None]).last_hidden_state[0]
        for hook in hooks:
            hook.remove()
        self._count += 1
        entry = {"id": self._count, "input_ids": ids, "hidden_state": final}
        if layers:
            asked = [final] if -1 in config.eagle3_layers_to_capture else []
            entry["aux_hidden_states"] = torch.cat(produced + asked, dim=1)
        self._unwritten.append(entry)
        if self._count % config.write_interval == 0:
            name = f"{config.file_prefix}_{self._count}.pt"
            torch.save(self._unwritten, Path(config.output_directory, name))
            self._unwritten = []
