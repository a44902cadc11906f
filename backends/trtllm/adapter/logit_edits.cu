#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <stdexcept>
#include <string>

#include "logit_edits.h"

namespace tgi {
namespace {

constexpr unsigned kThreads = 256;

template <typename Logit>
__global__ void edit_logits(LogitEdit const* edits, size_t count, float largest) {
  size_t index = size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index >= count) return;
  LogitEdit edit = edits[index];
  Logit& logit = static_cast<Logit*>(edit.row)[edit.token];
  float value = static_cast<float>(logit) + edit.bias;
  value = value < 0 ? value * edit.repetition_penalty : value / edit.repetition_penalty;
  logit = Logit(fminf(fmaxf(value - edit.penalty, -largest), largest));
}

void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("cannot edit logits: ") + cudaGetErrorString(status));
  }
}

}  // namespace

void apply_edits(LogitEdit const* edits, size_t count, bool half_precision) {
  cudaLaunchConfig_t launch{};
  launch.gridDim = dim3(static_cast<unsigned>((count + kThreads - 1) / kThreads));
  launch.blockDim = dim3(kThreads);
  // The Executor's stream is out of reach: its header includes one that NVIDIA does not install.
  check_cuda(cudaDeviceSynchronize());
  check_cuda(half_precision
                 ? cudaLaunchKernelEx(&launch, edit_logits<__half>, edits, count, 65504.0F)
                 : cudaLaunchKernelEx(&launch, edit_logits<float>, edits, count, 1e30F));
  check_cuda(cudaDeviceSynchronize());
}

}  // namespace tgi
