apiVersion: v2
name: tgi-trtllm
description: Serve an LLM on NVIDIA GPUs with TGI's and OpenAI's APIs
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
