add_library(adapter OBJECT abi.cpp config.cpp request.cpp step.cpp)
target_include_directories(adapter PUBLIC .)
target_compile_definitions(adapter PRIVATE PINNED_VERSION="${TRTLLM_VERSION}")
set_target_properties(adapter PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
