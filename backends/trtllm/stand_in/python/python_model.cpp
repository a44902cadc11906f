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
  py::object guide = py::none();
  if (request.guided) {
    char const* kinds[] = {"json", "json_schema", "regex", "ebnf"};
    auto kind = kinds[static_cast<int>(request.guided->guideType)];
    guide = py::make_tuple(kind, request.guided->guide);
  }
  py::object lora = py::none();
  if (auto const& given = request.lora) {
    auto bytes = [](tle::Tensor const& t) {
      return py::bytes(static_cast<char*>(t.data), t.bytes);
    };
    lora = py::make_tuple(given->taskId, bytes(given->config), bytes(given->weights),
                          given->weights.type == tle::DataType::kBF16);
  }
  bool zero = sampling.temperature == 0;
  return py::dict(
      "prompt"_a = request.inputTokenIds, "max_tokens"_a = request.maxTokens,
      "min_tokens"_a = sampling.minTokens, "end_id"_a = request.endId,
      "greedy"_a = is_greedy(sampling), "temperature"_a = zero ? 1 : sampling.temperature,
      "top_k"_a = std::min(sampling.topK.value_or(0), 1024),
      "top_p"_a = zero ? 1 : sampling.topP.value_or(1), "min_p"_a = sampling.minP,
      "seed"_a = sampling.seed, "client_id"_a = request.clientId,
      "processed"_a = request.logitsPostProcessorName.has_value(), "bad_words"_a = request.badWords,
      "scores_prompt"_a = request.outputConfig.returnContextLogits, "guide"_a = guide,
      "lora"_a = lora, "salt"_a = request.cacheSaltID.value_or(0));
}

class PythonModel : public Model {
 public:
  PythonModel(Engine const& engine, tle::ExecutorConfig const& config, std::string const& folder) {
    in_python([&] {
      py::object guided = py::none();
      if (auto const& g = config.guided) {
        guided = py::make_tuple(g->encodedVocab, g->tokenizerStr, g->stopTokenIds);
      }
      py::cpp_function process([&engine](py::list given) {
        std::vector<LogitsRow> rows;
        for (auto row : given) {
          auto [id, client_id, tokens, address] =
              row.cast<std::tuple<tle::IdType, tle::IdType, tle::VecTokens, uintptr_t>>();
          rows.push_back({id, client_id, {tokens}, reinterpret_cast<float*>(address)});
        }
        process_logits(engine, rows);
      });
      auto module = py::module_::import("runpy").attr("run_path")(folder + "/stand_in_model.py");
      model_ = module["Model"](engine.source, engine.max_batch_size, engine.max_seq_len,
                               engine.max_num_tokens, engine.kv_blocks * engine.tokens_per_block,
                               engine.block_reuse, guided, engine.windows, engine.half_logits,
                               engine.max_lora_rank, engine.host_blocks > 0, process);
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

  std::vector<float> context_logits(tle::IdType id) override {
    return in_python([&] { return model_.attr("context_logits")(id).cast<std::vector<float>>(); });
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
