// Part of the stand-in for TensorRT-LLM; see `executor/executor.h`.
#pragma once

extern "C" bool initTrtLlmPlugins();
