#include "loras.h"

#include <cstring>
#include <stdexcept>

namespace tgi {
namespace {

namespace tle = tensorrt_llm::executor;

constexpr int64_t kRowFields = 3;
constexpr int64_t kNumberBytes = 2;

template <typename T>
tle::Tensor copied(TgiSlice<T> values, tle::DataType type, int64_t rows, int64_t columns) {
  auto tensor = tle::Tensor::cpu(type, {rows, columns});
  if (tensor.getSizeInBytes() != values.size * sizeof(T)) {
    throw std::invalid_argument("a LoRA adapter's rows differ in length");
  }
  std::memcpy(tensor.getData(), values.data, tensor.getSizeInBytes());
  return tensor;
}

}  // namespace

void Loras::add(TgiLora const& lora) {
  auto rows = static_cast<int64_t>(lora.rows.size) / kRowFields;
  auto width = rows > 0 ? static_cast<int64_t>(lora.weights.size) / kNumberBytes / rows : 0;
  if (width == 0) throw std::invalid_argument("a LoRA adapter has no weights");
  auto type = lora.bfloat16 ? tle::DataType::kBF16 : tle::DataType::kFP16;
  tle::LoraConfig config(lora.id, copied(lora.weights, type, rows, width),
                         copied(lora.rows, tle::DataType::kINT32, rows, kRowFields));
  std::scoped_lock lock(mutex_);
  by_id_.emplace(lora.id, std::move(config));
}

void Loras::remove(uint64_t id) {
  std::unique_lock lock(mutex_);
  // Freed outside the lock, which requests wait for.
  auto removed = by_id_.extract(id);
  lock.unlock();
}

tle::LoraConfig Loras::find(uint64_t id) const {
  std::scoped_lock lock(mutex_);
  auto found = by_id_.find(id);
  if (found == by_id_.end()) throw std::invalid_argument("the request's adapter is not loaded");
  return found->second;
}

}  // namespace tgi
