// The adapter's C interface. It is private to this project: `src/abi.rs` is its mirror and its only
// user, and any change to either raises TGI_ABI_VERSION.
//
// A function that can fail returns null, or a message that stays valid until the same thread's next
// call. No exception leaves.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define TGI_ABI_VERSION 6
#define TGI_EXPORT extern "C" __attribute__((visibility("default")))

// Borrowed for the length of a call. `data` may be anything when `size` is 0.
template <typename T>
struct TgiSlice {
  T const* data;
  size_t size;

  T const* begin() const { return data; }
  T const* end() const { return data + size; }
};
using TgiText = TgiSlice<char>;
using TgiTokens = TgiSlice<int32_t>;

// All 0 if no request will have a LoRA adapter.
struct TgiLoraConfig {
  int32_t max_loras;  // The most that the enqueued requests have among them.
  int32_t max_rank;
  int32_t modules;  // Over all layers.
};

// The same on every rank.
struct TgiConfig {
  TgiText engine_folder;
  int32_t vocab_size;
  int32_t max_batch_size;
  int32_t max_num_tokens;
  int32_t kv_max_tokens;     // 0 leaves it to the fraction.
  float kv_memory_fraction;  // Of the memory that the engine leaves free; 0 for the default.
  bool chunked_context;
  bool block_reuse;
  bool cuda_graphs;
  // Each layer's attention window, repeated over the layers. Empty if they all see everything.
  TgiSlice<int32_t> attention_windows;
  // Where the leader can leave files for the last pipeline stage. Empty with one stage.
  TgiText shared_folder;
  // For guided decoding, which an empty vocabulary turns off.
  TgiSlice<TgiText> vocabulary;
  TgiText tokenizer_json;
  TgiTokens eos_token_ids;
  uint64_t host_cache_bytes;  // On each rank. 0 is none.
  TgiLoraConfig lora;
};

// The weights of one LoRA adapter, as the Executor takes them.
struct TgiLora {
  uint64_t id;             // Above 0, and never used for other weights.
  TgiSlice<int32_t> rows;  // For each row of `weights`: its module's id, its layer and its rank.
  TgiSlice<char> weights;  // Rows of one length, of 16-bit numbers: A, then B times the scale.
  bool bfloat16;           // Or else float16. It must be the engine's type.
};

// These mean what they do in the bridge's contract, which is not what they mean to the Executor.
struct TgiSampling {
  uint64_t seed;
  float temperature;
  int32_t top_k;
  float top_p;
  float min_p;
  float repetition_penalty;
  float frequency_penalty;
  float presence_penalty;
  float typical_p = 1;  // Not with a grammar, or with `min_new_tokens`.
};

struct TgiBias {
  int32_t token;
  float bias;
};

struct TgiScore {
  int32_t token;
  float logprob;
};

enum class TgiGrammar : uint8_t { kNone, kJsonSchema, kRegex, kEbnf };

struct TgiRequest {
  uint64_t client_id;  // Comes back in every output. No two running requests may share one.
  TgiTokens tokens;
  int32_t prompt_length;  // Any further `tokens` were generated, and are penalised as such.
  int32_t max_new_tokens;
  TgiTokens stop_tokens;    // Emitted, with their log probability.
  TgiTokens banned_tokens;  // Never drawn.
  int32_t end_id;           // A stop token that obeys `min_new_tokens` but is not emitted; or -1.
  int32_t min_new_tokens;
  TgiSampling sampling;
  TgiSlice<TgiBias> logit_bias;
  TgiTokens allowed_tokens;  // Empty allows all.
  TgiTokens bad_words;       // Each word's tokens, and then -1.
  TgiText grammar;
  TgiGrammar grammar_kind;
  bool logprobs;
  bool prompt_logprobs;  // Only if the engine gathers context logits.
  int32_t top_n;         // Not with pipeline stages.
  uint64_t cache_salt;   // Unless it is 0, cached blocks are shared only with the same salt.
  uint64_t lora_id;      // 0 is the base model.
  int64_t priority;      // Lower is sooner.
};

enum class TgiFinish : uint8_t {
  kNotFinished,
  kEndId,
  kStopToken,
  kLength,
  kCancelled,
  kFailed,         // This request alone.
  kForwardFailed,  // A forward pass, and with it every request that the Executor had taken up.
};

struct TgiProgress {
  int32_t reused_blocks;
  float prefill_seconds;  // From being scheduled to the first token.
  int32_t drafted;        // Both since the request began.
  int32_t accepted;
};

struct TgiOutput {
  uint64_t client_id;
  TgiTokens tokens;          // The new ones: none, one or several.
  TgiSlice<float> logprobs;  // One for each of `tokens`, or none.
  TgiSlice<TgiScore> top;    // `top_n` for each of `tokens`.
  // Once, if asked for: each of the prompt's tokens but the first, followed by its `top_n`.
  TgiSlice<TgiScore> prompt;
  TgiText error;
  TgiProgress progress;
  TgiFinish finish;
};

struct TgiStats {
  // Iterations since the last step that scheduled anything.
  uint32_t prefill_iterations;
  uint32_t decode_iterations;
  // At the latest iteration that reported them. Both count all of the host tier.
  uint64_t kv_tokens_used;
  uint64_t kv_tokens_total;
};

struct TgiStep {
  TgiSlice<TgiOutput> outputs;  // In order for each request.
  TgiStats stats;
};

// `abi.rs` asserts the same sizes.
static_assert(sizeof(TgiConfig) == 144 && sizeof(TgiRequest) == 208 && sizeof(TgiLora) == 48);
static_assert(sizeof(TgiOutput) == 112 && sizeof(TgiStep) == 40);

struct TgiExecutor;

TGI_EXPORT uint32_t tgi_abi_version() noexcept;

// Loads the engine. With several ranks it returns once all of them have called it.
TGI_EXPORT char const* tgi_create(TgiConfig const* config, TgiExecutor** executor) noexcept;

// These two are for any thread. A request that was enqueued keeps its weights.
TGI_EXPORT char const* tgi_load_lora(TgiExecutor* executor, TgiLora const* lora) noexcept;
TGI_EXPORT char const* tgi_unload_lora(TgiExecutor* executor, uint64_t id) noexcept;

// From one thread at a time: the Executor counts ids without a lock.
TGI_EXPORT char const* tgi_enqueue(TgiExecutor* executor, TgiRequest const* request,
                                   uint64_t* executor_id) noexcept;

// The request goes on until it has been scheduled, and still ends with a final output.
TGI_EXPORT char const* tgi_cancel(TgiExecutor* executor, uint64_t executor_id) noexcept;

// Sleeps until there is output or the time is up. From one thread at a time, which may run beside
// `tgi_enqueue` and `tgi_cancel`. The step is valid until the next call.
TGI_EXPORT char const* tgi_await(TgiExecutor* executor, uint32_t timeout_ms,
                                 TgiStep* step) noexcept;

// The leader waits here for its running requests, so cancel them first. The other ranks call
// nothing but this, and work inside it until the leader has called it too.
TGI_EXPORT char const* tgi_destroy(TgiExecutor* executor) noexcept;
