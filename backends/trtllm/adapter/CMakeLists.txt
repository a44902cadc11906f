add_library(adapter OBJECT 
  abi.cpp config.cpp distribution.cpp logit_edits.cu logit_rules.cpp logits_processor.cpp
  loras.cpp prompt_scores.cpp request.cpp step.cpp)
if(NOT CMAKE_CUDA_COMPILER_LOADED)
  set_source_files_properties(logit_edits.cu PROPERTIES LANGUAGE CXX)
endif()
target_include_directories(adapter PUBLIC .)
target_compile_definitions(adapter PRIVATE PINNED_VERSION="${TRTLLM_VERSION}")
set_target_properties(adapter PROPERTIES
  CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
