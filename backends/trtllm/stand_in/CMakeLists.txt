# A stand-in for TensorRT-LLM's Executor, for tests only and never shipped. It installs as NVIDIA's
# image lays the library out, so that the adapter is built against it exactly as it is there.
cmake_minimum_required(VERSION 3.24)
project(stand_in CXX)

option(STAND_IN_BARE "Leave out MPI and Python" OFF)

include(../../../cmake/Common.cmake)

add_library(tensorrt_llm SHARED
  src/batch.cpp src/echo_model.cpp src/engine.cpp src/executor.cpp src/world.cpp)
target_include_directories(tensorrt_llm PUBLIC include)
target_compile_definitions(tensorrt_llm PRIVATE PINNED_VERSION="${TRTLLM_VERSION}")
target_link_libraries(tensorrt_llm PRIVATE ${CMAKE_DL_LIBS})
# One translation unit parses the standard headers once.
set_target_properties(tensorrt_llm PROPERTIES UNITY_BUILD ON)

add_library(nvinfer_plugin_tensorrt_llm SHARED src/plugins.cpp)
target_link_libraries(nvinfer_plugin_tensorrt_llm PUBLIC tensorrt_llm)
set_target_properties(nvinfer_plugin_tensorrt_llm PROPERTIES INSTALL_RPATH $ORIGIN)

install(TARGETS tensorrt_llm nvinfer_plugin_tensorrt_llm LIBRARY DESTINATION lib)
install(DIRECTORY include/ DESTINATION include)

if(STAND_IN_BARE)
  return()
endif()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI COMPONENTS CXX)
if(MPI_FOUND)
  target_compile_definitions(tensorrt_llm PRIVATE WITH_MPI)
  target_link_libraries(tensorrt_llm PRIVATE MPI::MPI_CXX)
endif()

find_package(Python COMPONENTS Interpreter Development.Module)
if(Python_FOUND)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import pybind11; print(pybind11.get_include())"
    OUTPUT_VARIABLE pybind11_include OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(pybind11_include)
  add_library(stand_in_python MODULE python/python_model.cpp)
  target_include_directories(stand_in_python PRIVATE include src)
  target_include_directories(stand_in_python SYSTEM PRIVATE ${pybind11_include})
  target_link_libraries(stand_in_python PRIVATE Python::Module)
  # Optimising pybind11 would triple the build, for calls that take milliseconds anyway.
  target_compile_options(stand_in_python PRIVATE -O0 -fvisibility=hidden)
  install(TARGETS stand_in_python LIBRARY DESTINATION lib)
  install(FILES python/stand_in_model.py DESTINATION lib)
else()
  message(STATUS "No pybind11: the stand-in can echo, but not draw real tokens")
endif()
