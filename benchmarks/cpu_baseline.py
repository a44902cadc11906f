"""One stream on the CPU: the server, through HTTP, beside transformers' `generate`.

    .venv/bin/python -m benchmarks.cpu_baseline

Both run the same weights in float32 on the same number of threads, greedily, on random prompts.
They take turns, so that whatever else the machine does slows both alike.
"""

import argparse
import statistics
import time

import torch
from transformers import PreTrainedModel

from tests.support.models import DEFAULT_MODEL, model_folder
from tests.support.reference import Reference
from tests.support.server import Server
from tgi_trtllm._bench.run import measure
from tgi_trtllm._bench.workload import Workload


def transformers_rate(model: PreTrainedModel, workload: Workload) -> float:
    prompt = torch.tensor(list(workload.prompts(template_tokens=0)))
    started = time.perf_counter()
    with torch.inference_mode():
        output = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            max_new_tokens=workload.output_tokens,
            eos_token_id=[],
        )
    return (output.shape[1] - prompt.shape[1]) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model-id", default=DEFAULT_MODEL)
    parser.add_argument("--input-tokens", type=int, default=128)
    parser.add_argument("--output-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    folder = model_folder(options.model_id)
    model = Reference(folder).model
    flags = ("--model-id", folder, "--backend", "embedded", "--device", "cpu")
    ours, theirs = [], []
    with Server(*flags, env={"OMP_NUM_THREADS": options.threads}) as server:
        transformers_rate(model, Workload(options.input_tokens, 4, requests=1))
        for seed in range(options.rounds):
            workload = Workload(options.input_tokens, options.output_tokens, requests=1, seed=seed)
            ours.append(measure(server.url, workload).output_tokens_per_second)
            theirs.append(transformers_rate(model, workload))

    print(
        f"{options.model_id}, {options.input_tokens} tokens in and {options.output_tokens} out, "
        f"{options.threads} threads, median of {options.rounds} rounds"
    )
    for name, rates in {"tgi-trtllm, through HTTP": ours, "transformers generate": theirs}.items():
        spread = f"{min(rates):.1f} to {max(rates):.1f}"
        print(f"{name:26}{statistics.median(rates):6.1f} output tokens/s ({spread})")
    print(f"{'ratio':26}{statistics.median(ours) / statistics.median(theirs):6.2f}")


if __name__ == "__main__":
    main()
