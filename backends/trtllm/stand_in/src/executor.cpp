// The Executor's threads and queues.

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <set>
#include <thread>

#include "batch.h"
#include "world.h"

bool stand_in_plugins_registered = false;

namespace tensorrt_llm::executor {
namespace {

using namespace stand_in;

constexpr size_t kStatsKept = 1000;

std::unique_ptr<Model> load_model(Engine const& engine, ExecutorConfig const& config) {
  if (engine.source.starts_with("echo")) return echo_model(engine);
  require(0, std::filesystem::is_directory(engine.source), "Failed to deserialize cuda engine.");
  Dl_info self;
  dladdr(&stand_in_plugins_registered, &self);
  auto folder = std::filesystem::path(self.dli_fname).parent_path();
  void* library = dlopen((folder / "libstand_in_python.so").c_str(), RTLD_NOW);
  if (!library) throw std::runtime_error(dlerror());
  auto load =
      reinterpret_cast<decltype(&stand_in_python_model)>(dlsym(library, "stand_in_python_model"));
  return std::unique_ptr<Model>(load(engine, config, folder.c_str()));
}

}  // namespace

char const* version() noexcept {
  auto* pretended = std::getenv("STAND_IN_VERSION");
  return pretended ? pretended : PINNED_VERSION;
}

class Executor::Impl {
 public:
  Impl(std::filesystem::path const& folder, ExecutorConfig const& config)
      : world_(World::join()), engine_(folder, config) {
    require(0, stand_in_plugins_registered, "Cannot find plugin: GPTAttention");
    require(0, world_.size == engine_.world_size, "MPI worldSize is expected to equal tp*pp*cp");
    if (world_.rank > 0) {
      thread_ = std::thread([this] {
        while (world_.broadcast(false)) continue;
      });
      return;
    }
    batch_.emplace(engine_, config.guided.has_value(), load_model(engine_, config));
    thread_ = std::thread([this] { lead(); });
  }

  IdType enqueue(Request const& request) {
    check_usable();
    // Outside the lock, as in the library: two callers at once are a data race.
    auto id = ++last_id_;
    std::scoped_lock lock(mutex_);
    auto priority = [](auto const& entry) { return entry.second.priority; };
    auto place = std::ranges::upper_bound(queue_, request.priority, std::greater<>(), priority);
    queue_.emplace(place, id, request);
    work_.notify_one();
    return id;
  }

  std::vector<Response> await(std::chrono::milliseconds timeout) {
    check_usable();
    std::unique_lock lock(mutex_);
    answered_.wait_for(lock, timeout, [&] { return !responses_.empty(); });
    return std::exchange(responses_, {});
  }

  void cancel(IdType id) {
    check_usable();
    std::scoped_lock lock(mutex_);
    cancelled_.insert(id);
  }

  std::deque<IterationStats> stats() {
    check_usable();
    std::scoped_lock lock(mutex_);
    return std::exchange(stats_, {});
  }

  // Returns once the queued and the running requests have ended.
  void shut_down() {
    if (std::scoped_lock lock(mutex_); stopping_.exchange(true)) return;
    work_.notify_one();
    thread_.join();
  }

 private:
  void check_usable() const {
    require(0, !stopping_, "Shutdown called");
    require(0, world_.rank == 0, "With LEADER communication mode, only leader rank may call this");
  }

  void lead() {
    while (world_.broadcast(fetch())) {
      auto stats = batch_->iterate();
      auto responses = batch_->take_responses();
      std::unique_lock lock(mutex_);
      if (stats_.size() == kStatsKept) stats_.pop_front();
      stats_.push_back(stats);
      std::ranges::move(responses, std::back_inserter(responses_));
      lock.unlock();
      answered_.notify_all();
    }
  }

  // Sleeps until there is work; false means that none will come.
  bool fetch() {
    std::unique_lock lock(mutex_);
    work_.wait(lock, [&] { return !queue_.empty() || batch_->size() > 0 || stopping_; });
    if (queue_.empty() && batch_->size() == 0) return false;
    auto lowest = queue_.empty() ? 1 : batch_->lowest_priority();
    while (!queue_.empty() && (std::ssize(*batch_) < engine_.max_batch_size ||
                               queue_.front().second.priority > lowest)) {
      batch_->take(queue_.front().first, std::move(queue_.front().second));
      queue_.pop_front();
    }
    // A cancel does not reach into the queue: it waits for its request to leave it.
    std::erase_if(cancelled_, [&](IdType id) {
      return batch_->cancel(id) ||
             std::ranges::none_of(queue_, [&](auto& entry) { return entry.first == id; });
    });
    return true;
  }

  World const world_;
  Engine const engine_;
  std::optional<Batch> batch_;
  IdType last_id_ = 0;

  std::mutex mutex_;
  std::condition_variable work_, answered_;
  std::deque<std::pair<IdType, Request>> queue_;
  std::set<IdType> cancelled_;
  std::vector<Response> responses_;
  std::deque<IterationStats> stats_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

Executor::Executor(std::filesystem::path const& modelPath, ModelType, ExecutorConfig const& config)
    : impl_(std::make_unique<Impl>(modelPath, config)) {}

Executor::~Executor() { shutdown(); }

IdType Executor::enqueueRequest(Request const& request) { return impl_->enqueue(request); }

std::vector<Response> Executor::awaitResponses(std::chrono::milliseconds timeout) {
  return impl_->await(timeout);
}

void Executor::cancelRequest(IdType requestId) { impl_->cancel(requestId); }

std::deque<IterationStats> Executor::getLatestIterationStats() { return impl_->stats(); }

void Executor::shutdown() { impl_->shut_down(); }

}  // namespace tensorrt_llm::executor
