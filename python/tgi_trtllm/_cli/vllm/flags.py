"""The flags of `vllm serve` that have no counterpart here: 0.36's, and some that recipes still use.

A name that ends in `=` takes one value, one that ends in `+` takes several, and the rest are
switches. Values are never logged, since some are keys.
"""

from typing import NamedTuple

_REFUSED = {
    "Run one server for each replica, behind a load balancer.": """
        data-parallel-size= data-parallel-rank= data-parallel-start-rank= data-parallel-size-local=
        data-parallel-hybrid-lb data-parallel-external-lb data-parallel-multi-port-external-lb
        headless
    """,
    "Use --tensor-parallel-size, on one machine.": """
        pipeline-parallel-size= nnodes= node-rank= decode-context-parallel-size=
        prefill-context-parallel-size=
    """,
    "Choose the GPUs with CUDA_VISIBLE_DEVICES.": "device-ids=",
    "One server does both prefill and decoding, and keeps its cache to itself.": """
        mm-encoder-only kv-transfer-config= kv-events-config= ec-events-config= ec-transfer-config=
        ec-manager-config= enable-prompt-token-ids tokens-only enable-scale-out
    """,
    "Only text generation is served.": """
        runner= convert= pooler-config= io-processor-plugin= diffusion-config= task=
    """,
    "Name the adapter in each request's `model`.": "default-mm-loras=",
    "Change config.json in a copy of the model's folder, and serve that.": """
        hf-config-path= disable-sliding-window hf-overrides= rope-theta=
    """,
    "Use --quantize fp8 and --kv-cache-dtype fp8, or serve a quantized checkpoint.": """
        quantization-config= kv-cache-dtype-skip-layers+ calculate-kv-scales
    """,
    "Send `logit_bias`, `bad_words` or `allowed_token_ids` in the request.": """
        masked-token-ids+ logits-processors+
    """,
    "Send `return_tokens_as_token_ids` in the request.": "return-tokens-as-token-ids",
    "Send `stream_options.include_usage` in the request.": "enable-force-include-usage",
    "Mark each tool as `strict` in the request.": "tool-strict-level=",
    "Send token ids as the `prompt`, with `return_token_ids`.": "skip-tokenizer-init",
    "Log probabilities are the model's own, as with raw_logprobs.": "logprobs-mode=",
    "The chat template decides: give your own with --chat-template.": """
        reasoning-config= reasoning-effort-map= response-role= cohere-format=
    """,
    "Let the client run its tools.": "tool-server=",
    "Put a reverse proxy before the server.": """
        uds= ssl-keyfile= ssl-certfile= ssl-ca-certs= enable-ssl-refresh ssl-cert-reqs= ssl-ciphers=
        root-path= middleware=
    """,
    "Only vLLM has this: leave it out, or stay on vLLM.": """
        enable-return-routed-experts return-sampling-mask enable-trace-replay model-class-overrides=
        enable-sleep-mode checkpoint-prepare-on-startup worker-cls= worker-extension-cls=
        scheduler-cls= watermark-config= aux-output-config= model-share-config=
        weight-transfer-config= enable-per-request-metrics grpc-port= grpc
    """,
}
_IGNORED = {
    "tool calls and reasoning are always parsed, in the format of the chat template": """
        reasoning-parser= reasoning-parser-plugin= enable-auto-tool-choice tool-call-parser=
        tool-parser-plugin= cohere-is-reasoning-model enable-reasoning
    """,
    "prompts are made by the model's own tokenizer and chat template": """
        tokenizer-mode= chat-template-content-format= anthropic-disabled-thinking-effort=
    """,
    "that is always so": """
        exclude-tools-when-tool-choice-none enable-prompt-tokens-details
    """,
    "requests go by their `priority`, and then by arrival": "scheduling-policy=",
    "requests that would need it are refused": """
        allowed-local-media-path= enable-prompt-embeds enable-mm-embeds video-pruning-rate=
        video-pruning-method= trust-request-chat-template trust-request-mm-kwargs
    """,
    "images are processed as the checkpoint says, and the backend runs its vision tower": """
        media-io-kwargs= mm-processor-cache-type=
        mm-hasher-algorithm= mm-shm-cache-max-object-size-mb= mm-shm-cache-buffer-name=
        mm-encoder-tp-mode= mm-encoder-attn-backend= mm-encoder-attn-dtype=
        mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-path= mm-encoder-fp8-scale-save-margin=
        mm-encoder-fp8-scale-save-every-wrap interleave-mm-strings skip-mm-profiling
        mm-tensor-ipc= mm-processor-device=
        mm-ipc-gpu-memory-gb= mm-device-do-normalize disable-chunked-mm-input
        encoder-cache-size= mm-tensor-refs-config= disable-mm-preprocessor-cache
    """,
    "it tunes a feature that is off": """
        sleep-mode-backend= sleep-mode-offload-cudagraph sleep-preserve-parameter-names+
        dcp-q-replicate dcp-kv-cache-interleave-size= cp-kv-cache-interleave-size=
        data-parallel-address= data-parallel-rpc-port=
        data-parallel-coordinator-startup-timeout-seconds= data-parallel-backend= enable-elastic-ep
        elastic-ep-max-dp-size= dp-sync-interval= disable-nccl-for-dp-synchronization
        max-num-inflight-kv-loads=
        max-async-kv-loads-per-step= pp-microbatch-min-tokens= data-parallel-supervisor-port=
        dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s=
        dp-supervisor-probe-failure-threshold= enable-flash-late-interaction
        headless-client-handshake-address= enable-nccl-comm-suspend dcp-comm-backend=
    """,
    "an adapter is applied whole, or refused when it is loaded": """
        max-expert-lora-rank= lora-split-k-reduction= lora-dtype= enable-tower-connector-lora
        max-cpu-loras= fully-sharded-loras lora-target-modules+ enable-lora-embedding-modules
        specialize-active-lora enable-mixed-moe-lora-format enable-moe-shared-loras
        max-lora-cls-labels=
    """,
    "the checkpoint is read in the format that transformers writes": """
        allow-deprecated-quantization config-format= model-impl= safetensors-load-strategy=
        safetensors-prefetch-num-threads= safetensors-prefetch-block-size=
        model-loader-extra-config= ignore-patterns+ use-tqdm-on-load release-weight-page-cache
        pt-load-map-location= shuffle-safetensors-files max-parallel-loading-workers=
    """,
    "the weights stay on the device; --gpu-memory-utilization or --max-batch-total-tokens sizes "
    "the cache, and --kv-offloading-size its host tier": """
        enable-cumem-allocator kv-cache-memory-bytes= enable-extensible-kv-cache
        num-gpu-blocks-override= kv-offloading-backend= offload-backend=
        cpu-offload-gb= cpu-offload-params+ offload-group-size= offload-num-in-group=
        offload-prefetch-step= offload-params+ engram-config= swap-space=
    """,
    "the backend lays out its cache": """
        enable-mamba-cache-stochastic-rounding mamba-cache-philox-rounds= block-size=
        prefix-caching-hash-algo= prefix-cache-retention-interval= kv-sharing-fast-prefill
        swa-bounded-replay mamba-cache-dtype= mamba-ssm-cache-dtype= mamba-block-size=
        prefix-match-unit= enable-mamba-shared-prefix-checkpoint replayssm-buffer-len= use-replayssm
        disable-hybrid-kv-cache-manager mamba-cache-mode=
    """,
    "the backend spreads the model over its GPUs": """
        distributed-executor-backend= distributed-timeout-seconds= cpu-distributed-timeout-seconds=
        numa-bind numa-bind-nodes+ numa-bind-cpus+ enable-hc-sp enable-expert-parallel
        enable-batch-sharded-sampling enable-ep-weight-filter all2all-backend=
        all2all-timeout-seconds= enable-dbo enable-shm-tensor-arena ubatch-size=
        dbo-decode-token-threshold= dbo-prefill-token-threshold= dbo-schedule= enable-eplb
        eplb-config= expert-placement-strategy= disable-custom-all-reduce enable-fault-tolerance
        fault-tolerance-config=
    """,
    "the backend chooses its kernels and CUDA graphs": """
        use-fp64-gumbel attention-backend= mamba-backend= mamba-ssu-algorithm=
        mamba-prefill-backend= cudagraph-capture-sizes+ max-cudagraph-capture-size= ir-op-priority=
        enable-flashinfer-autotune monokernel moe-backend= linear-backend=
        sparse-indexer-topk-backend= compilation-config= attention-config= kernel-config=
        additional-config= optimization-level= performance-mode= gdn-prefill-backend=
        kda-prefill-backend= kda-decode-backend= guided-decoding-backend= disable-cascade-attn
        max-seq-len-to-capture= cuda-graph-sizes+
    """,
    "--max-concurrent-requests bounds the queue": "max-num-queued-reqs= max-num-queued-tokens=",
    "the backend schedules its steps": """
        max-num-scheduled-tokens= max-num-active-seqs= long-prefill-token-threshold=
        long-prefill-token-threshold-adaptive enable-chunked-prefill scheduler-reserve-full-isl
        watermark= prefill-schedule-interval= enable-prefill-hold prefill-hold-ttft-weight=
        prefill-hold-max-wait= cache-aware-admission-window= cache-aware-admission-threshold=
        async-scheduling async-scheduling-depth= stream-interval= num-scheduler-steps=
        max-num-partial-prefills=
    """,
    "LOG_LEVEL and --json-output set up the log, and /metrics is always served": """
        ray-workers-use-nsight logging-config= log-level= show-hidden-metrics-for-version=
        collect-detailed-traces+ per-request-spec-decode-metrics= kv-cache-metrics
        kv-cache-metrics-sample= custom-histogram-buckets= cudagraph-metrics
        enable-layerwise-nvtx-tracing enable-mfu-metrics enable-logging-iteration-details
        jit-monitor-mode= jit-monitor-verbose profiler-config= disable-log-stats
        aggregate-engine-logging enable-log-requests max-log-len= enable-server-load-tracking
        enable-log-outputs enable-log-deltas log-error-stack uvicorn-log-level=
        disable-uvicorn-access-log disable-access-log-for-endpoints=
    """,
    "the HTTP server has no such setting": """
        renderer-num-workers= watchdog-config= fail-on-environ-validation sse-keep-alive-interval=
        enable-tokenizer-info-endpoint fingerprint-mode= fingerprint-value=
        allow-credentials allowed-methods= allowed-headers= enable-request-id-headers
        disable-fastapi-docs h11-max-incomplete-event-size= h11-max-header-count=
        enable-offline-docs endpoint-plugin-stop-timeout= disable-frontend-multiprocessing
        api-server-count=
    """,
}

HARMLESS_VALUES = {
    "--convert": ("auto", "none"),
    "--data-parallel-size": ("1",),
    "--decode-context-parallel-size": ("1",),
    "--logprobs-mode": ("raw_logprobs",),
    "--nnodes": ("1",),
    "--node-rank": ("0",),
    "--pipeline-parallel-size": ("1",),
    "--prefill-context-parallel-size": ("1",),
    "--response-role": ("assistant",),
    "--runner": ("auto", "generate"),
    "--task": ("auto", "generate"),
    "--tool-strict-level": ("auto",),
}
"""With these, a refused flag asks for nothing."""

OTHER_NAMES = {
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-dc": "--diffusion-config",
    "-dcp": "--decode-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpa": "--data-parallel-address",
    "-dpb": "--data-parallel-backend",
    "-dpe": "--data-parallel-external-lb",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpl": "--data-parallel-size-local",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-dpn": "--data-parallel-rank",
    "-dpp": "--data-parallel-rpc-port",
    "-dpr": "--data-parallel-start-rank",
    "-ep": "--enable-expert-parallel",
    "-n": "--nnodes",
    "-O": "--optimization-level",
    "-pcp": "--prefill-context-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-r": "--node-rank",
    "-sc": "--speculative-config",
    "--device-memory-utilization": "--gpu-memory-utilization",
}

SWITCH, ONE, SEVERAL = "", "=", "+"


class Unsupported(NamedTuple):
    takes: str
    """`SWITCH`, `ONE` or `SEVERAL`."""
    text: str
    """Why it is ignored, or what to do in its place."""


def _by_name(table: dict[str, str]) -> dict[str, Unsupported]:
    flags = {}
    for text, entries in table.items():
        for entry in entries.split():
            name = entry.rstrip(ONE + SEVERAL)
            flags[f"--{name}"] = Unsupported(entry.removeprefix(name), text)
    return flags


REFUSED, IGNORED = _by_name(_REFUSED), _by_name(_IGNORED)
