// The LoRA adapters that requests may name.
#pragma once

#include <tensorrt_llm/executor/executor.h>

#include <map>
#include <mutex>

#include "abi.h"

namespace tgi {

// Every request carries its adapter's tensors, which are shared and not copied. The Executor may
// have dropped them from its own cache, and would then fail a request that has only the id.
class Loras {
 public:
  void add(TgiLora const& lora);
  void remove(uint64_t id);
  // Throws if there is none.
  tensorrt_llm::executor::LoraConfig find(uint64_t id) const;

 private:
  mutable std::mutex mutex_;
  std::map<uint64_t, tensorrt_llm::executor::LoraConfig> by_id_;
};

}  // namespace tgi
