#include <tensorrt_llm/plugins/api/tllmPlugin.h>

// Defined by the Executor, which loads no engine until it is set.
extern bool stand_in_plugins_registered;

bool initTrtLlmPlugins() { return stand_in_plugins_registered = true; }
