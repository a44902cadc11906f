# The adapter: the one part of the server that is compiled against TensorRT-LLM.
cmake_minimum_required(VERSION 3.24)
project(tgi_trtllm_adapter CXX)

option(HEADERS_ONLY "Compile against TensorRT-LLM's headers, and link nothing" OFF)

include(../../cmake/Common.cmake)
include(../../cmake/TensorRTLLM.cmake)

# The stand-in brings a CUDA header of its own, with which the kernel runs on the CPU.
if(NOT EXISTS ${TRTLLM_INCLUDE}/cuda_runtime.h)
  set(CMAKE_CUDA_ARCHITECTURES 80 90 100 120)
  set(CMAKE_CUDA_STANDARD 17)
  find_program(CMAKE_CUDA_COMPILER nvcc HINTS ${CUDA_INCLUDE}/../bin REQUIRED)
  enable_language(CUDA)
endif()

add_subdirectory(adapter)
target_link_libraries(adapter PRIVATE trtllm::headers)

if(NOT HEADERS_ONLY)
  trtllm_find_libraries()
  add_library(tgi_trtllm_adapter SHARED $<TARGET_OBJECTS:adapter>)
  target_link_libraries(tgi_trtllm_adapter PRIVATE trtllm::libraries)
  # A call that the library lacks, or a different C++ ABI, fails here and not at start-up.
  target_link_options(tgi_trtllm_adapter PRIVATE LINKER:--no-undefined)
  set_target_properties(tgi_trtllm_adapter PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS tgi_trtllm_adapter LIBRARY DESTINATION lib)
endif()
