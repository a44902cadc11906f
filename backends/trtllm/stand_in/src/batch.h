// The requests that the Executor has taken from its queue. Only its execution thread touches them.
#pragma once

#include <map>
#include <utility>

#include "model.h"

namespace stand_in {

class Batch {
 public:
  Batch(Engine const& engine, bool guided_decoding, std::unique_ptr<Model> model)
      : engine_(engine), guided_decoding_(guided_decoding), model_(std::move(model)) {}

  size_t size() const { return active_.size(); }

  // A request above this leaves the queue even if the batch is full.
  float lowest_priority() const;

  // The length checks happen only now, and a refusal is a response.
  void take(tle::IdType id, tle::Request request);

  // Takes effect on a request once it has been scheduled. Returns whether the id was known.
  bool cancel(tle::IdType id);

  // One forward pass. If it throws, every request here fails, and the batch goes on.
  tle::IterationStats iterate();

  std::vector<tle::Response> take_responses() { return std::exchange(responses_, {}); }

 private:
  struct Active {
    explicit Active(tle::Request given) : request(std::move(given)) {}

    tle::Request request;
    int32_t blocks = 0;  // Above 0 once scheduled.
    bool cancelled = false;
    int32_t generated = 0;
    tle::VecTokens unsent;
    std::vector<float> logprobs;
    std::optional<tle::Tensor> context_logits;
    tle::FinishReason finish = tle::FinishReason::kNOT_FINISHED;
    tle::RequestPerfMetrics metrics;
  };

  std::string lora_refusal(tle::LoraConfig const& lora) const;
  int32_t schedule();
  void inject_fault() const;
  tle::Tensor gather(tle::IdType id) const;
  void accept(Active& active, Draw const& draw) const;
  void respond(tle::IdType id, Active& active);
  void release(tle::IdType id, Active const& active);

  Engine const& engine_;
  bool guided_decoding_;
  std::unique_ptr<Model> model_;
  std::map<tle::IdType, Active> active_;
  int32_t used_blocks_ = 0;
  std::vector<tle::Response> responses_;
};

}  // namespace stand_in
