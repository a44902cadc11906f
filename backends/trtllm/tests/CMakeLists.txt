# GoogleTest for the adapter, on the stand-in Executor, with all of both under a sanitizer.
cmake_minimum_required(VERSION 3.24)
project(adapter_tests CXX)

set(SANITIZER address CACHE STRING "address or thread")
set(CMAKE_BUILD_TYPE Sanitized)
set(CMAKE_UNITY_BUILD ON)
set(STAND_IN_BARE ON CACHE BOOL "" FORCE)

include(../../../cmake/Common.cmake)
if(SANITIZER STREQUAL address)
  set(SANITIZER address,undefined)
endif()
add_compile_options(-g1 -fsanitize=${SANITIZER} -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS)
add_link_options(-fsanitize=${SANITIZER})

add_subdirectory(../stand_in stand_in)
add_subdirectory(../adapter adapter)
target_link_libraries(adapter PUBLIC nvinfer_plugin_tensorrt_llm)

find_package(GTest REQUIRED)
add_executable(run_tests abi_test.cpp logits_test.cpp translate_test.cpp)
target_link_libraries(run_tests PRIVATE adapter GTest::gtest_main)
