#include <array>
#include <mutex>

#include "api/batch.h"
#include "api/checks.h"
#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "cpu/threads.h"
#include "cuda/backend.h"
#include "plan/host_executor.h"
#include "plan/planner.h"
#include "plan/report.h"
#include "trunkline/trunkline.h"

namespace trunkline {

class Plan::Impl {
 public:
  Impl(const Shape& shape, Device device)
      : device_(device),
        runner_(device.is_cpu() ? cpu::make_runner(shape)
                                : cuda::make_runner(device.index, shape)) {
    settings_.shape = shape;
  }

  void set_options(const PlanOptions& options) {
    settings_.mask = api::check_options(options);
    settings_.share = options.share;
    settings_.forced_splits = options.num_splits;
  }

  /// `query_tokens`, where q is at hand, is how many it has.
  void update(const Batch& batch, std::optional<int64_t> query_tokens, Stream stream) {
    const std::scoped_lock lock(mutex_);
    runner_->check_replaceable(stream);
    const api::HostBatch host_batch(batch, device_, stream);
    plan::Settings settings = settings_;
    settings.model = runner_->cost_model();

    // The two executors take turns, so that a failure leaves the current plan whole.
    plan::HostExecutor& spare = executors_[1 - current_];
    spare.reset();
    const plan::Planned planned = plan::make_plan(spare, host_batch.arrays(), settings);
    host_batch.refuse(planned.requests.fault, settings.shape);
    if (query_tokens) host_batch.require_query_tokens(*query_tokens);
    runner_->load(planned.work, stream);
    largest_workspace_ =
        greater(largest_workspace_, Workspace::bytes(settings.shape, planned.work));
    planned_ = planned;
    settings_ = settings;
    current_ = 1 - current_;
  }

  void run(const Inputs& inputs, const Outputs& outputs, const RunOptions& options, Stream stream) {
    const std::scoped_lock lock(mutex_);
    const Problem problem =
        api::check_run(inputs, outputs, options, settings_.shape, planned_.work.row_count, device_);
    if (planned_.work.row_count > 0) runner_->run(problem, stream);
  }

  PlanStats stats() const {
    const std::scoped_lock lock(mutex_);
    return count();
  }

  std::string describe() const {
    const std::scoped_lock lock(mutex_);
    return plan::describe(planned_, count());
  }

  bool is_on_cpu() const { return device_.is_cpu(); }

  bool serves(const Shape& shape, Device device) const {
    return shape == settings_.shape && device == device_ &&
           runner_->kernel() == cpu::current_isa().name;
  }

  size_t bytes_held() const {
    return executors_[0].bytes_held() + executors_[1].bytes_held() + largest_workspace_;
  }

 private:
  PlanStats count() const {
    PlanStats stats = plan::count(planned_, settings_);
    stats.kernel = runner_->kernel();
    return stats;
  }

  mutable cpu::ForkSafeMutex mutex_;
  Device device_;
  std::unique_ptr<plan::Runner> runner_;
  plan::Settings settings_{};
  std::array<plan::HostExecutor, 2> executors_;
  int current_ = 0;
  plan::Planned planned_;
  size_t largest_workspace_ = 0;
};

namespace {

/// Faulting in fresh memory takes longer than planning, or than a small call. So each thread keeps
/// the last CPU plan that it dropped, unless that is large, as the home of its next. A GPU's memory
/// comes from a pool.
class SparePlan {
 public:
  static std::unique_ptr<Plan::Impl> take(const Shape& shape, Device device) {
    if (SparePlan* spare = get(); spare && spare->plan_ && spare->plan_->serves(shape, device)) {
      return std::move(spare->plan_);
    }
    return std::make_unique<Plan::Impl>(shape, device);
  }

  static void offer(std::unique_ptr<Plan::Impl> plan) {
    constexpr size_t kMaxBytes = size_t{32} << 20;
    if (!plan || !plan->is_on_cpu() || plan->bytes_held() > kMaxBytes) return;
    if (SparePlan* spare = get()) spare->plan_ = std::move(plan);
  }

  ~SparePlan() { thread_is_ending = true; }

 private:
  /// Null for a plan that outlives this thread's variables, such as a static one.
  static SparePlan* get() {
    if (thread_is_ending) return nullptr;
    thread_local SparePlan spare;
    return &spare;
  }

  static inline thread_local bool thread_is_ending = false;
  std::unique_ptr<Plan::Impl> plan_;
};

}  // namespace

Plan::Plan(const Inputs& inputs, const Batch& batch, const PlanOptions& options, Stream stream)
    : impl_(SparePlan::take(api::check_shape(inputs), inputs.q.device)) {
  impl_->set_options(options);
  impl_->update(batch, inputs.q.shape[0], stream);
}

Plan::Plan(Plan&&) noexcept = default;
Plan& Plan::operator=(Plan&&) noexcept = default;
Plan::~Plan() { SparePlan::offer(std::move(impl_)); }

void Plan::update(const Batch& batch, Stream stream) { impl_->update(batch, {}, stream); }

void Plan::run(const Inputs& inputs, const Outputs& outputs, const RunOptions& options,
               Stream stream) {
  impl_->run(inputs, outputs, options, stream);
}

PlanStats Plan::stats() const { return impl_->stats(); }
std::string Plan::describe() const { return impl_->describe(); }

void paged_attention(const Inputs& inputs, const Batch& batch, const Outputs& outputs,
                     const PlanOptions& plan_options, const RunOptions& run_options,
                     Stream stream) {
  Plan(inputs, batch, plan_options, stream).run(inputs, outputs, run_options, stream);
}

}  // namespace trunkline
