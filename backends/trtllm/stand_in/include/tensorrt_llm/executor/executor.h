// A stand-in for TensorRT-LLM's Executor, for tests only. It is not NVIDIA's code.
//
// It declares what the adapter uses and no more, under the library's names, with the library's
// defaults and range checks. Settings are public fields here, so that tests can read them.
#pragma once

#include <chrono>
#include <cstdint>
#include <cstring>
#include <deque>
#include <filesystem>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

namespace tensorrt_llm::runtime {
class CudaStream;
}

namespace tensorrt_llm::executor {

using IdType = uint64_t;
using VecTokens = std::vector<int32_t>;
using BeamTokens = std::vector<VecTokens>;
using StreamPtr = std::shared_ptr<runtime::CudaStream>;

char const* version() noexcept;

template <typename T>
T require(T value, bool condition, char const* text) {
  if (!condition) throw std::runtime_error(std::string("Assertion failed: ") + text);
  return value;
}

struct SamplingConfig {
  explicit SamplingConfig(int32_t beamWidth = 1) { require(0, beamWidth == 1, "beamWidth == 1"); }
  void setTopK(int32_t k) { topK = require(k, k >= 0, "topK >= 0"); }
  void setTopP(float p) { topP = require(p, p > 0 && p <= 1, "0 < topP <= 1"); }
  void setMinP(float p) { minP = require(p, p >= 0 && p <= 1, "0 <= minP <= 1"); }
  void setTemperature(float t) { temperature = require(t, t >= 0, "temperature >= 0"); }
  void setSeed(uint64_t value) { seed = value; }
  void setMinTokens(int32_t n) { minTokens = require(n, n >= 0, "minTokens >= 0"); }

  std::optional<int32_t> topK;
  std::optional<float> topP;
  float minP = 0;
  float temperature = 1;
  uint64_t seed = 0;
  int32_t minTokens = 1;
};

struct OutputConfig {
  bool returnLogProbs = false;
  bool returnContextLogits = false;
  bool returnPerfMetrics = false;
};

enum class DataType { kUINT8, kINT32, kBF16, kFP16, kFP32 };

// All memory is the CPU's here.
struct Tensor {
  static Tensor of(DataType type, void* data, std::initializer_list<int64_t> shape) {
    bool wide = type == DataType::kFP32 || type == DataType::kINT32;
    int64_t bytes = wide ? 4 : type == DataType::kUINT8 ? 1 : 2;
    for (auto size : shape) bytes *= size;
    return {type, data, static_cast<size_t>(bytes), nullptr};
  }
  static Tensor cpu(DataType type, std::initializer_list<int64_t> shape) {
    auto owned = std::make_shared<std::vector<char>>(of(type, nullptr, shape).bytes);
    return {type, owned->data(), owned->size(), owned};
  }
  size_t getSizeInBytes() const { return bytes; }
  Tensor copyToCpu(StreamPtr) const {
    auto* start = static_cast<char const*>(data);
    auto copy = std::make_shared<std::vector<char>>(start, start + bytes);
    return {type, copy->data(), bytes, copy};
  }
  Tensor copyToGpu(StreamPtr stream) const { return copyToCpu(stream); }
  void setFrom(Tensor const& other, StreamPtr) { std::memcpy(data, other.data, other.bytes); }
  void* getData() { return data; }
  void const* getData() const { return data; }
  DataType getDataType() const { return type; }

  DataType type;
  void* data;
  size_t bytes;
  std::shared_ptr<std::vector<char>> owned;
};

using LogitsPostProcessorBatched =
    std::function<void(std::vector<IdType> const&, std::vector<Tensor>&,
                       std::vector<std::reference_wrapper<BeamTokens const>> const&,
                       StreamPtr const&, std::vector<std::optional<IdType>> const&)>;

struct LogitsPostProcessorConfig {
  void setProcessorBatched(LogitsPostProcessorBatched const& given) { processorBatched = given; }
  void setReplicate(bool enable) { replicate = enable; }

  LogitsPostProcessorBatched processorBatched;
  bool replicate = true;
};

struct GuidedDecodingParams {
  enum class GuideType { kJSON_SCHEMA = 1, kREGEX = 2, kEBNF_GRAMMAR = 3 };
  GuidedDecodingParams(GuideType type, std::string text) : guideType(type), guide(text) {}

  GuideType guideType;
  std::string guide;
};

struct LoraConfig {
  LoraConfig(IdType id, Tensor given, Tensor rows) : taskId(id), weights(given), config(rows) {
    require(0, rows.type == DataType::kINT32, "Expected lora config tensor to have type kINT32");
  }

  IdType taskId;
  Tensor weights, config;
};

struct Request {
  static constexpr auto kBatchedPostProcessorName = "batched";

  Request(VecTokens input, int32_t max, bool stream, SamplingConfig sampling, OutputConfig output)
      : inputTokenIds(std::move(input)),
        maxTokens(require(max, max > 0, "mMaxNewTokens > 0")),
        streaming(require(stream, stream, "the stand-in only streams")),
        samplingConfig(sampling),
        outputConfig(output) {
    require(0, !inputTokenIds.empty(), "!mInputTokenIds.empty()");
  }
  void setClientId(IdType id) { clientId = id; }
  void setEndId(int32_t id) { endId = id; }
  void setStopWords(std::list<VecTokens> const& words) { stopWords = words; }
  void setBadWords(std::list<VecTokens> const& words) { badWords = words; }
  void setLogitsPostProcessorName(std::string const& name) { logitsPostProcessorName = name; }
  void setGuidedDecodingParams(GuidedDecodingParams const& params) { guided = params; }
  void setCacheSaltID(uint64_t salt) { cacheSaltID = salt; }
  void setLoraConfig(LoraConfig const& given) { lora = given; }
  void setPriority(float value) { priority = value; }

  VecTokens inputTokenIds;
  int32_t maxTokens;
  bool streaming;
  SamplingConfig samplingConfig;
  OutputConfig outputConfig;
  std::optional<IdType> clientId;
  int32_t endId = -1;
  std::list<VecTokens> stopWords;
  std::list<VecTokens> badWords;
  std::optional<std::string> logitsPostProcessorName;
  std::optional<GuidedDecodingParams> guided;
  std::optional<uint64_t> cacheSaltID;
  std::optional<LoraConfig> lora;
  float priority = 0.5F;
};

enum class FinishReason { kNOT_FINISHED, kEND_ID, kSTOP_WORDS, kLENGTH, kTIMED_OUT, kCANCELLED };

struct RequestPerfMetrics {
  struct {
    std::chrono::steady_clock::time_point firstScheduledTime, firstTokenTime;
  } timingMetrics;
  struct {
    int32_t numReusedBlocks = 0;
  } kvCacheMetrics;
  struct {
    int32_t totalAcceptedDraftTokens = 0, totalDraftTokens = 0;
  } speculativeDecoding;
};

struct Result {
  bool isFinal = false;
  std::vector<VecTokens> outputTokenIds;
  std::optional<std::vector<std::vector<float>>> logProbs;
  std::optional<Tensor> contextLogits;
  std::vector<FinishReason> finishReasons;
  std::optional<RequestPerfMetrics> requestPerfMetrics;
};

class Response {
 public:
  Response(IdType id, std::variant<std::string, Result> body, std::optional<IdType> clientId)
      : id_(id), body_(std::move(body)), clientId_(clientId) {}
  IdType getRequestId() const { return id_; }
  std::optional<IdType> getClientId() const { return clientId_; }
  bool hasError() const { return body_.index() == 0; }
  // Each throws on the other kind of response.
  std::string const& getErrorMsg() const { return std::get<std::string>(body_); }
  Result const& getResult() const { return std::get<Result>(body_); }

 private:
  IdType id_;
  std::variant<std::string, Result> body_;
  std::optional<IdType> clientId_;
};

struct KvCacheStats {
  int32_t maxNumBlocks, usedNumBlocks, tokensPerBlock;
};

struct InflightBatchingStats {
  int32_t numContextRequests, numGenRequests;
};

struct IterationStats {
  std::optional<KvCacheStats> kvCacheStats;
  std::optional<InflightBatchingStats> inflightBatchingStats;
};

struct KvCacheConfig {
  explicit KvCacheConfig(bool reuse = true) : enableBlockReuse(reuse) {}
  void setEnablePartialReuse(bool enable) { enablePartialReuse = enable; }
  void setMaxTokens(int32_t n) { maxTokens = require(n, n > 0, "maxTokens > 0"); }
  void setFreeGpuMemoryFraction(float f) { fraction = require(f, f > 0 && f < 1, "0 < f < 1"); }
  void setMaxAttentionWindowVec(std::vector<int32_t> windows) { maxAttentionWindowVec = windows; }
  void setHostCacheSize(size_t bytes) { hostCacheSize = bytes; }

  size_t hostCacheSize = 0;
  bool enableBlockReuse;
  std::vector<int32_t> maxAttentionWindowVec;
  bool enablePartialReuse = true;
  std::optional<int32_t> maxTokens;
  float fraction = 0.9F;
};

struct PeftCacheConfig {
  explicit PeftCacheConfig(int32_t host = 0, int32_t device = 0, int32_t optimal = 8,
                           int32_t largest = 64)
      : numHostModuleLayer(host),
        numDeviceModuleLayer(device),
        optimalAdapterSize(optimal),
        maxAdapterSize(largest) {}

  int32_t numHostModuleLayer, numDeviceModuleLayer, optimalAdapterSize, maxAdapterSize;
};

enum class CapacitySchedulerPolicy { kMAX_UTILIZATION, kGUARANTEED_NO_EVICT };

struct SchedulerConfig {
  explicit SchedulerConfig(CapacitySchedulerPolicy chosen) : policy(chosen) {}

  CapacitySchedulerPolicy policy;
};

struct ExtendedRuntimePerfKnobConfig {
  void setCudaGraphMode(bool enable) { cudaGraphMode = enable; }
  void setCudaGraphCacheSize(int32_t size) { cudaGraphCacheSize = size; }

  bool cudaGraphMode = false;
  int32_t cudaGraphCacheSize = 0;
};

struct GuidedDecodingConfig {
  enum class GuidedDecodingBackend { kXGRAMMAR };

  GuidedDecodingConfig(GuidedDecodingBackend, std::vector<std::string> vocabulary,
                       std::string tokenizer, VecTokens stops)
      : encodedVocab(std::move(vocabulary)), tokenizerStr(tokenizer), stopTokenIds(stops) {}

  std::vector<std::string> encodedVocab;
  std::string tokenizerStr;
  VecTokens stopTokenIds;
};

struct ExecutorConfig {
  explicit ExecutorConfig(int32_t beamWidth) { require(0, beamWidth == 1, "maxBeamWidth == 1"); }
  void setMaxBatchSize(int32_t n) { maxBatchSize = require(n, n > 0, "maxBatchSize > 0"); }
  void setMaxNumTokens(int32_t n) { maxNumTokens = require(n, n > 0, "maxNumTokens > 0"); }
  void setSchedulerConfig(SchedulerConfig const& config) { scheduler = config; }
  void setKvCacheConfig(KvCacheConfig const& config) { kvCache = config; }
  void setEnableChunkedContext(bool enable) { enableChunkedContext = enable; }
  void setNormalizeLogProbs(bool enable) { normalizeLogProbs = enable; }
  void setExtendedRuntimePerfKnobConfig(ExtendedRuntimePerfKnobConfig const& k) { knobs = k; }
  void setGuidedDecodingConfig(GuidedDecodingConfig const& config) { guided = config; }
  void setLogitsPostProcessorConfig(LogitsPostProcessorConfig const& c) { logitsProcessor = c; }
  void setFailFastOnAttentionWindowTooLarge(bool enable) { failFast = enable; }
  void setPeftCacheConfig(PeftCacheConfig const& config) { peftCache = config; }

  PeftCacheConfig peftCache;
  LogitsPostProcessorConfig logitsProcessor;
  bool failFast = false;
  std::optional<int32_t> maxBatchSize;
  std::optional<int32_t> maxNumTokens;
  SchedulerConfig scheduler{CapacitySchedulerPolicy::kGUARANTEED_NO_EVICT};
  KvCacheConfig kvCache;
  bool enableChunkedContext = true;
  bool normalizeLogProbs = true;
  ExtendedRuntimePerfKnobConfig knobs;
  std::optional<GuidedDecodingConfig> guided;
};

enum class ModelType { kDECODER_ONLY };

class Executor {
 public:
  Executor(std::filesystem::path const& modelPath, ModelType, ExecutorConfig const& config);
  ~Executor();
  [[nodiscard]] IdType enqueueRequest(Request const& request);
  [[nodiscard]] std::vector<Response> awaitResponses(std::chrono::milliseconds timeout);
  void cancelRequest(IdType requestId);
  std::deque<IterationStats> getLatestIterationStats();
  void shutdown();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace tensorrt_llm::executor
