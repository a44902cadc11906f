"""A load generator for any OpenAI-compatible server.

from tgi_trtllm._bench.run import measure
from tgi_trtllm._bench.workload import Workload

result = measure("http://127.0.0.1:3000", Workload(concurrency=64, requests=256))
"""
