# The pinned release of TensorRT-LLM, and where to find it. The defaults are those of NVIDIA's image.
#
#   trtllm::headers    what the Executor's declarations need
#   trtllm::libraries  the prebuilt libraries, from trtllm_find_libraries()

set(TRTLLM_ROOT /app/tensorrt_llm CACHE PATH "Holds TensorRT-LLM's include/ and lib/")
set(TRTLLM_INCLUDE ${TRTLLM_ROOT}/include CACHE PATH "Holds tensorrt_llm/executor/executor.h")
set(CUDA_INCLUDE /usr/local/cuda/include CACHE PATH "Holds the CUDA runtime's headers")

if(NOT EXISTS ${TRTLLM_INCLUDE}/tensorrt_llm/executor/executor.h)
  message(FATAL_ERROR "No tensorrt_llm/executor/executor.h in ${TRTLLM_INCLUDE}. Build inside "
                      "NVIDIA's TensorRT-LLM ${TRTLLM_VERSION} image, or set TRTLLM_ROOT.")
endif()

add_library(trtllm::headers INTERFACE IMPORTED)
foreach(folder ${TRTLLM_INCLUDE} ${CUDA_INCLUDE} ${CUDA_INCLUDE}/cccl)
  if(EXISTS ${folder})
    target_include_directories(trtllm::headers INTERFACE ${folder})
  endif()
endforeach()

function(trtllm_find_libraries)
  find_library(TRTLLM_LIBRARY tensorrt_llm HINTS ${TRTLLM_ROOT}/lib REQUIRED)
  find_library(TRTLLM_PLUGINS nvinfer_plugin_tensorrt_llm HINTS ${TRTLLM_ROOT}/lib REQUIRED)
  add_library(trtllm::libraries INTERFACE IMPORTED)
  target_link_libraries(trtllm::libraries INTERFACE ${TRTLLM_PLUGINS} ${TRTLLM_LIBRARY})
endfunction()
