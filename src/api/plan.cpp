#include <array>
#include <mutex>

#include "api/batch.h"
#include "api/checks.h"
#include "cpu/backend.h"
#include "cpu/dispatch.h"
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
        runner_(device.is_cpu() ? cpu::make_runner(shape) : cuda::make_runner(device.index, shape)) {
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
    planned_ = planned;
    settings_ = settings;
    current_ = 1 - current_;
  }

  void run(const Inputs& inputs, const Outputs& outputs, const RunOptions& options, Stream stream) {
    const std::scoped_lock lock(mutex_);
    const Problem problem = api::check_run(inputs, outputs, options, settings_.shape,
                                           planned_.work.row_count, device_);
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

  bool serves(const Shape& shape, Device device) const {
    return shape == settings_.shape && device == device_ &&
           (!device.is_cpu() || runner_->kernel() == cpu::current_isa().name);
  }

  size_t bytes_held() const {
    return executors_[0].bytes_held() + executors_[1].bytes_held() +
           Workspace::bytes(settings_.shape, planned_.work);
  }

 private:
  PlanStats count() const {
    PlanStats stats = plan::count(planned_, settings_);
    stats.kernel = runner_->kernel();
    return stats;
  }

  mutable std::mutex mutex_;
  Device device_;
  std::unique_ptr<plan::Runner> runner_;
  plan::Settings settings_{};
  std::array<plan::HostExecutor, 2> executors_;
  int current_ = 0;
  plan::Planned planned_;
};

Plan::Plan(const Inputs& inputs, const Batch& batch, const PlanOptions& options, Stream stream)
    : impl_(std::make_unique<Impl>(api::check_shape(inputs), inputs.q.device)) {
  impl_->set_options(options);
  impl_->update(batch, inputs.q.shape[0], stream);
}

Plan::Plan(Plan&&) noexcept = default;
Plan& Plan::operator=(Plan&&) noexcept = default;
Plan::~Plan() = default;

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
  // Faulting in fresh memory takes longer than a small call, so each thread keeps its last CPU
  // plan's, unless that is large. A GPU's memory comes from a pool.
  constexpr size_t kMaxKeptBytes = size_t{32} << 20;
  thread_local std::unique_ptr<Plan::Impl> kept;

  const Shape shape = api::check_shape(inputs);
  const Device device = inputs.q.device;
  std::unique_ptr<Plan::Impl> plan =
      kept && kept->serves(shape, device) ? std::move(kept)
                                          : std::make_unique<Plan::Impl>(shape, device);
  plan->set_options(plan_options);
  plan->update(batch, inputs.q.shape[0], stream);
  plan->run(inputs, outputs, run_options, stream);
  if (device.is_cpu() && plan->bytes_held() <= kMaxKeptBytes) kept = std::move(plan);
}

}  // namespace trunkline
