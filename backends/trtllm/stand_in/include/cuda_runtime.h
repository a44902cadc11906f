// As much of CUDA's runtime as lets the adapter's kernel compile as C++ and run on the CPU.
#pragma once

#define __global__

struct dim3 {
  dim3(unsigned size = 1) : x(size) {}
  unsigned x;
};
inline thread_local dim3 blockDim, blockIdx, threadIdx;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
};

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };

inline char const* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }

inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }

template <typename... Expected, typename... Given>
cudaError_t cudaLaunchKernelEx(cudaLaunchConfig_t const* config, void (*kernel)(Expected...),
                               Given&&... arguments) {
  if (config->gridDim.x == 0) return cudaErrorInvalidConfiguration;
  blockDim = config->blockDim;
  for (blockIdx.x = 0; blockIdx.x < config->gridDim.x; ++blockIdx.x) {
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) kernel(arguments...);
  }
  return cudaSuccess;
}
