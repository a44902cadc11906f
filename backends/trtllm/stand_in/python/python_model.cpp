// Real tokens: a model that calls `stand_in_model.py`, in the interpreter of the server itself.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>

#include "model.h"

namespace py = pybind11;
using namespace py::literals;

namespace stand_in {
namespace {

// Holds the GIL for the call, and lets no Python object out, not even inside an exception.
template <typename Call>
auto in_python(Call call) {
  py::gil_scoped_acquire gil;
  try {
    return call();
  } catch (py::error_already_set const& error) {
    throw std::runtime_error(error.what());
  }
}

py::dict describe(tle::Request const& request) {
  auto const& sampling = request.samplingConfig;
  py::dict bias;
  for (size_t token = 0; request.embeddingBias && token < request.embeddingBias->values.size();
       ++token) {
    if (auto value = request.embeddingBias->values[token]; value != 0)
      bias[py::int_(token)] = value;
  }
  py::object guide = py::none();
  if (request.guided) {
    bool regex = request.guided->guideType == tle::GuidedDecodingParams::GuideType::kREGEX;
    guide = py::make_tuple(regex ? "regex" : "json_schema", request.guided->guide);
  }
  bool zero = sampling.temperature == 0;
  return py::dict("prompt"_a = request.inputTokenIds, "max_tokens"_a = request.maxTokens,
                  "min_tokens"_a = sampling.minTokens, "end_id"_a = request.endId,
                  "greedy"_a = is_greedy(sampling),
                  "temperature"_a = zero ? 1 : sampling.temperature,
                  "top_k"_a = std::min(sampling.topK.value_or(0), 1024),
                  "top_p"_a = zero ? 1 : sampling.topP.value_or(1), "min_p"_a = sampling.minP,
                  "seed"_a = sampling.seed, "repetition_penalty"_a = sampling.repetitionPenalty,
                  "presence_penalty"_a = sampling.presencePenalty,
                  "frequency_penalty"_a = sampling.frequencyPenalty,
                  "prompt_ignore_length"_a = sampling.promptIgnoreLength, "bias"_a = bias,
                  "bad_words"_a = request.badWords, "guide"_a = guide,
                  "salt"_a = request.cacheSaltID.value_or(0));
}

class PythonModel : public Model {
 public:
  PythonModel(Engine const& engine, tle::ExecutorConfig const& config, std::string const& folder) {
    in_python([&] {
      py::object guided = py::none();
      if (auto const& g = config.guided) {
        guided = py::make_tuple(g->encodedVocab, g->tokenizerStr, g->stopTokenIds);
      }
      auto module = py::module_::import("runpy").attr("run_path")(folder + "/stand_in_model.py");
      model_ = module["Model"](engine.source, engine.max_batch_size, engine.max_seq_len,
                               engine.max_num_tokens, engine.kv_blocks * engine.tokens_per_block,
                               engine.block_reuse, guided);
    });
  }

  ~PythonModel() override {
    in_python([&] { model_ = {}; });
  }

  void add(tle::IdType id, tle::Request const& request) override {
    in_python([&] { model_.attr("add")(id, describe(request)); });
  }

  void remove(tle::IdType id) override {
    in_python([&] { model_.attr("remove")(id); });
  }

  std::vector<Draw> forward() override {
    return in_python([&] {
      std::vector<Draw> draws;
      for (auto row : model_.attr("forward")()) {
        auto [id, token, logprob, cached] =
            row.cast<std::tuple<tle::IdType, int32_t, float, int32_t>>();
        draws.push_back({id, token, logprob, cached});
      }
      return draws;
    });
  }

 private:
  py::object model_;
};

}  // namespace

__attribute__((visibility("default"))) Model* stand_in_python_model(
    Engine const& engine, tle::ExecutorConfig const& config, char const* library_folder) {
  return new PythonModel(engine, config, library_folder);
}

}  // namespace stand_in
