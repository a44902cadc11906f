"""The library's worker process, as a thread around the embedded engine."""

import itertools
import json
import queue
import threading
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from safetensors.torch import load_file

from backends.trtllm.stand_in.python.stand_in_model import (
    HOST_GIB,
    Constraint,
    intercept_logits,
    load_lora,
)
from tensorrt_llm._stand_in_release import fault, record
from tensorrt_llm._stand_in_sampler import Sampler
from tensorrt_llm.llmapi.result import RequestError, RequestOutput
from tgi_trtllm._backends.grammar import xgrammar
from tgi_trtllm._contract import Grammar
from tgi_trtllm._embedded.engine import Engine
from tgi_trtllm._options import BackendOptions

_CACHE_TOKENS = 16384
_MODULES = {
    "attn_q": "q_proj",
    "attn_k": "k_proj",
    "attn_v": "v_proj",
    "attn_dense": "o_proj",
    "mlp_h_to_4h": "gate_proj",
    "mlp_4h_to_h": "down_proj",
    "mlp_gate": "up_proj",
}


@dataclass
class Response:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    finish_reason: str | None = None
    at_stop_word: bool = False
    cached_tokens: int = 0
    iteration: int = 0


class Worker:
    def __init__(self, args):
        self._args = args
        self._cache_tokens = args.kv_cache_config.max_tokens or _CACHE_TOKENS
        # A sequence that the cache cannot hold is shortened, and no caller is told.
        self._longest = min(args.max_seq_len, self._cache_tokens)
        self._ids = itertools.count(1)
        self._commands, self._iterations = queue.SimpleQueue(), []
        self._results, self._unsent = {}, {}
        self._queue, self._reserved = [], {}
        self._priorities, self._adapters, self._loaded_adapters = {}, {}, set()
        self._prompts = {}
        self._compiler = None
        self._loop_has_ended = False
        self.is_shut_down = False
        self._engine = self._load()
        self._sampler = Sampler.of(args, self._engine.limits.vocab_size)
        intercept_logits(self._engine, self._edit)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def submit(self, prompt, parameters, salt, lora, priority):
        id = next(self._ids)
        result = RequestOutput(parameters, lambda: self._commands.put(lambda: self._abort(id)))
        self._commands.put(lambda: self._add(id, result, prompt, parameters, salt, lora, priority))
        return result

    def take_iterations(self):
        iterations, self._iterations = self._iterations, []
        return iterations

    def shut_down(self):
        self.is_shut_down = True
        self._commands.put(lambda: None)
        self._thread.join()
        self._engine.close()

    def _load(self):
        args, cache = self._args, self._args.kv_cache_config
        options = BackendOptions(
            device="cpu",
            dtype="float32",
            max_batch_size=min(args.max_batch_size, 32),
            max_total_tokens=self._longest,
            max_batch_total_tokens=self._cache_tokens,
            prefix_caching=cache.enable_block_reuse,
            random_weights=args.load_format == "dummy",
            host_cache_gib=HOST_GIB if cache.host_cache_size and cache.enable_block_reuse else 0,
            enable_lora=args.lora_config is not None,
            max_lora_rank=args.lora_config and args.lora_config.max_lora_rank,
        )
        record("worker", config=json.loads(Path(args.model, "config.json").read_text()))
        tokenizer = args.tokenizer.backend_tokenizer.to_str()
        return Engine.load(Path(args.model), options, tokenizer, [args.tokenizer.eos_token_id or 0])

    def _run(self):
        while not self.is_shut_down:
            if not self._commands.empty() or not self._results or self._loop_has_ended:
                self._commands.get()()
            elif (trouble := fault()) == "hang":
                time.sleep(0.01)
            elif trouble and trouble not in ("hash", "stats"):
                self._fail(trouble)
            else:
                try:
                    self._step()
                except Exception as error:
                    self._end_loop(str(error))

    def _add(self, id, result, prompt, parameters, salt, lora, priority):
        self._results[id], self._unsent[id] = result, Response()
        try:
            room = self._longest - len(prompt.ids)
            if room <= 0:
                raise ValueError(
                    f"`default_max_tokens` ({room}) must be greater than 0, "
                    f"`default_max_tokens` ({room}) = max_seq_len ({self._longest}) - ..."
                )
            request = self._sampler.request(id, prompt.ids, parameters, room, salt)
            request, self._prompts[id] = replace(request, images=prompt.images), prompt
            if lora and self._args.lora_config:  # Otherwise it is dropped in silence.
                request = replace(request, adapter=self._read_adapter(lora))
            self._queue.append(self._guided(request, parameters.guided_decoding))
            self._priorities[id] = priority
            if getattr(self._args.scheduler_config, "waiting_queue_policy", "") == "priority":
                # Those that have a place in the batch wait for the cache in the order they got it.
                placed = self._args.max_batch_size - len(self._reserved)
                self._queue[placed:] = sorted(
                    self._queue[placed:], key=lambda entry: -self._priorities[entry[0].id]
                )
        except Exception as error:
            self._send({id: RequestError(str(error))})

    def _read_adapter(self, lora):
        """Its scale comes from `lora_alpha` alone, and a module that was not named is skipped."""
        if lora.lora_int_id not in self._loaded_adapters:
            config = json.loads(Path(lora.lora_path, "adapter_config.json").read_text())
            tensors = load_file(Path(lora.lora_path, "adapter_model.safetensors"))
            targets = {_MODULES[name] for name in self._args.lora_config.lora_target_modules}
            factors = {}
            for key, a in tensors.items():
                module = key.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
                if module.rpartition(".")[2] in targets:
                    b = tensors[key.replace("lora_A", "lora_B")]
                    factors[module] = a, b * config["lora_alpha"] / len(a)
            load_lora(self._engine, lora.lora_int_id, factors)
            self._loaded_adapters.add(lora.lora_int_id)
        return lora.lora_int_id

    def _admit(self):
        """In the queue's order, and only with room for the longest answer that a request allows."""
        while self._queue and len(self._reserved) < self._args.max_batch_size:
            request, constraint = self._queue[0]
            needed = len(request.prompt) + request.max_new_tokens
            if sum(self._reserved.values()) + needed > self._cache_tokens:
                return
            if request.adapter:
                self._adapters[request.id] = request.adapter
                if len(set(self._adapters.values())) > self._args.lora_config.max_cpu_loras:
                    raise RuntimeError("PEFT Cache is full")
            self._reserved[request.id] = needed
            self._engine.add(request, constraint)
            del self._queue[0]

    def _edit(self, rows):
        for position, row in enumerate(rows):
            if self._prompts[row.id].images and self.input_processor.has_m_rope:
                image, outside = self.input_processor.image_token, self._sampler.vocab_size + 1
                row.tokens[:] = [outside if token == image else token for token in row.tokens]
            self._sampler.edit(position, row, self._results[row.id]._parameters)

    def _guided(self, request, guide):
        if guide is None:
            return request, None
        given = {"json_schema": guide.json, "regex": guide.regex, "ebnf": guide.grammar}
        [grammar] = [Grammar(kind, source) for kind, source in given.items() if source is not None]
        if self._args.guided_decoding_backend == "llguidance":
            return replace(request, grammar=grammar), None
        assert self._args.guided_decoding_backend == "xgrammar", "no guided decoding backend is set"
        tokenizer, size = self._args.tokenizer, self._sampler.vocab_size
        if self._compiler is None:
            # Special tokens are spelt out like any other.
            spelling = {id: piece for piece, id in tokenizer.get_vocab().items()}
            self._compiler = xgrammar.Compiler(
                {
                    "vocabulary": [spelling.get(id, "") for id in range(size)],
                    "tokenizer_json": tokenizer.backend_tokenizer.to_str(),
                    "eos_token_ids": [tokenizer.eos_token_id],
                }
            )
        return request, Constraint(self._compiler.compile(grammar.kind, grammar.source), size)

    def _abort(self, id):
        record("abort")
        if id not in self._results:
            return
        if self._unsent[id].iteration:
            self._send({id: Response(finish_reason="cancelled")})
        else:  # A request that is still queued is dropped, and never answered.
            self._forget(id)

    def _fail(self, trouble):
        error = "CUDA error: an illegal memory access"
        if trouble == "fail":
            return self._end_loop(error)
        self.is_shut_down = True  # A dead worker ends the LLM.
        self._send({id: RuntimeError(error) for id in self._results})

    def _end_loop(self, error):
        """A failed step is each request's own error. Later ones are taken, and never answered."""
        self._loop_has_ended = True
        self._send({id: RequestError(error) for id in self._results})

    def _step(self):
        self._admit()
        self._check_batch([self._prompts[id] for id in self._reserved])
        prefills = self._engine.stats.prefill_steps
        ready = {}
        for update in self._engine.step().as_updates():
            if update.id in self._results and (response := self._collect(update)):
                ready[update.id] = response
        if self._args.enable_iter_perf_stats:
            self._note_iteration(self._engine.stats.prefill_steps > prefills)
        self._send(ready)

    def _check_batch(self, prompts):
        if len({prompt.has_positions for prompt in prompts}) > 1:
            raise RuntimeError("The size of mrope_position_ids does not match the batch")
        # Gemma 3 embeds all of a prompt's images in every step that holds any part of it.
        in_parts = (
            self._args.enable_chunked_prefill or self._args.kv_cache_config.enable_block_reuse
        )
        if in_parts and any(prompt.images and not prompt.has_positions for prompt in prompts):
            raise ValueError("Multimodal token count mismatch")
        # It finds their places by id, among all the prompts of the step.
        places = sum(prompt.ids.count(self.input_processor.image_token) for prompt in prompts)
        filled = sum(image.end - image.start for prompt in prompts for image in prompt.images)
        if filled and places != filled and not self.input_processor.has_m_rope:
            raise ValueError("Multimodal token count mismatch")

    def _collect(self, update):
        if update.end == "failed":
            return RequestError(update.error)
        response, parameters = self._unsent[update.id], self._results[update.id]._parameters
        if update.prefill:
            response.cached_tokens = update.prefill.cached_tokens
            if (asked := parameters.prompt_logprobs) is not None:
                scored = [*update.prefill.logprobs, update.tokens[0]]
                response.prompt_logprobs = [self._sampler.logprobs(one, asked) for one in scored]
        for token in update.tokens:
            response.at_stop_word = update.end == "stop_token" and token.id != parameters.end_id
            if self._sampler.is_cpp and token.id == parameters.end_id:
                continue
            response.tokens.append(token.id)
            if entry := self._sampler.logprobs(token, parameters.logprobs):
                response.logprobs.append(entry)
        response.finish_reason = {"stop_token": "stop"}.get(update.end, update.end)
        # Under speculation every draft is right, so a step brings them all and one more.
        drafts = self._args.speculative_config
        wanted = drafts.max_draft_len + 1 if drafts and response.iteration else 1
        if len(response.tokens) < wanted and not update.end:
            return None
        response.iteration += 1
        self._unsent[update.id] = Response(
            cached_tokens=response.cached_tokens, iteration=response.iteration
        )
        return response

    def _note_iteration(self, read_a_prompt):
        size, stats = self._args.kv_cache_config.tokens_per_block, self._engine.stats
        host_tokens = self._args.kv_cache_config.host_cache_size or 0  # A byte each.
        # Whatever is not free on the GPU counts as used, and so all of the host tier does.
        used = -(-stats.kv_tokens_used // size) + host_tokens // size
        self._iterations.append(
            {
                "inflightBatchingStats": {
                    "numContextRequests": int(read_a_prompt),
                    "numGenRequests": len(self._results) - read_a_prompt,
                    "numPausedRequests": 0,
                },
                "kvCacheStats": {
                    "maxNumBlocks": (self._cache_tokens + host_tokens) // size,
                    "usedNumBlocks": used,
                    "tokensPerBlock": size,
                },
            }
        )

    def _send(self, responses):
        """Wakes the readers of one step together."""
        deliveries = [(self._results[id], response) for id, response in responses.items()]
        for id, response in responses.items():
            if isinstance(response, Exception) or response.finish_reason:
                self._forget(id)

        def deliver():
            for result, response in deliveries:
                result._responses.put_nowait(response)

        if deliveries and not (loop := deliveries[0][0]._loop).is_closed():
            loop.call_soon_threadsafe(deliver)

    def _forget(self, id):
        self._engine.cancel(id)
        for table in (self._reserved, self._priorities, self._adapters, self._prompts):
            table.pop(id, None)
        self._queue = [entry for entry in self._queue if entry[0].id != id]
        del self._results[id], self._unsent[id]
