#include <algorithm>
#include <string>
#include <vector>

#include "translate.h"

namespace tgi {
namespace {

tle::KvCacheConfig kv_cache(TgiConfig const& config) {
  tle::KvCacheConfig cache(config.block_reuse);
  // A block reused in part is reported as a whole one, which would overstate the cached tokens.
  cache.setEnablePartialReuse(false);
  if (config.kv_max_tokens > 0) cache.setMaxTokens(config.kv_max_tokens);
  if (config.kv_memory_fraction > 0) cache.setFreeGpuMemoryFraction(config.kv_memory_fraction);
  if (config.host_cache_bytes > 0) cache.setHostCacheSize(config.host_cache_bytes);
  if (auto windows = config.attention_windows; windows.size > 0) {
    cache.setMaxAttentionWindowVec(std::vector<int32_t>(windows.begin(), windows.end()));
  }
  return cache;
}

// Its sizes count modules of rank 1. A request fails if the host's cache is full of adapters in
// use, and one that has ended is not let go of at once, so that cache has room to spare.
tle::PeftCacheConfig lora_cache(TgiLoraConfig const& lora) {
  auto size = static_cast<double>(lora.max_loras) * lora.max_rank * lora.modules;
  auto device = static_cast<int32_t>(std::min<double>(size, INT32_MAX / 2));
  return tle::PeftCacheConfig(/*numHostModuleLayer=*/2 * device, /*numDeviceModuleLayer=*/device,
                              /*optimalAdapterSize=*/std::min(lora.max_rank, 8),
                              /*maxAdapterSize=*/lora.max_rank);
}

tle::ExtendedRuntimePerfKnobConfig cuda_graphs(TgiConfig const& config) {
  tle::ExtendedRuntimePerfKnobConfig knobs;
  knobs.setCudaGraphMode(config.cuda_graphs);
  // A graph serves one batch size and range of lengths, and the default keeps a single one. The
  // Executor keeps no more than the batch size, and NVIDIA's own benchmark no more than 1000.
  knobs.setCudaGraphCacheSize(std::min(config.max_batch_size, 1000));
  return knobs;
}

tle::GuidedDecodingConfig guided_decoding(TgiConfig const& config) {
  std::vector<std::string> vocabulary;
  vocabulary.reserve(config.vocabulary.size);
  for (auto const& token : config.vocabulary) vocabulary.emplace_back(token.begin(), token.end());

  return tle::GuidedDecodingConfig(
      tle::GuidedDecodingConfig::GuidedDecodingBackend::kXGRAMMAR, std::move(vocabulary),
      std::string(config.tokenizer_json.begin(), config.tokenizer_json.end()),
      tle::VecTokens(config.eos_token_ids.begin(), config.eos_token_ids.end()));
}

}  // namespace

tle::ExecutorConfig to_config(TgiConfig const& config, LogitRules const& rules) {
  // Leader mode is the default.
  tle::ExecutorConfig result(/*maxBeamWidth=*/1);
  result.setMaxBatchSize(config.max_batch_size);
  result.setMaxNumTokens(config.max_num_tokens);
  // An evicted request would resume with its grammar back at the start.
  result.setSchedulerConfig(
      tle::SchedulerConfig(tle::CapacitySchedulerPolicy::kGUARANTEED_NO_EVICT));
  result.setKvCacheConfig(kv_cache(config));
  // Each window has a pool of its own, and the statistics give only their sum. So nothing would
  // tell how far the Executor had narrowed a window to fit it.
  result.setFailFastOnAttentionWindowTooLarge(config.attention_windows.size > 1);
  result.setLogitsPostProcessorConfig(logits_processor(rules, config.vocab_size));
  result.setEnableChunkedContext(config.chunked_context);
  result.setExtendedRuntimePerfKnobConfig(cuda_graphs(config));
  // Otherwise they are shares of the top-k candidates alone, and always 0 when greedy.
  result.setNormalizeLogProbs(false);
  if (config.vocabulary.size > 0) result.setGuidedDecodingConfig(guided_decoding(config));
  if (config.lora.max_loras > 0) result.setPeftCacheConfig(lora_cache(config.lora));
  return result;
}

}  // namespace tgi
