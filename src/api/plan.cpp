#include <mutex>

#include "api/batch.h"
#include "api/checks.h"
#include "api/sizing.h"
#include "core/require.h"
#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "cpu/threads.h"
#include "cuda/backend.h"
#include "plan/report.h"
#include "trunkline/trunkline.h"

namespace trunkline {

class Plan::Impl {
 public:
  Impl(std::unique_ptr<plan::Runner> runner, Device device)
      : device_(device), runner_(std::move(runner)) {}

  void start(const plan::Settings& settings, const api::Sizing& sizing) {
    settings_ = settings;
    sizing_ = sizing;
  }

  /// `q_tokens` is how many q has, where it is at hand.
  void update(const Batch& batch, std::optional<int64_t> q_tokens, Stream stream) {
    const std::scoped_lock lock(mutex_);
    const plan::BatchArrays arrays = api::check_batch(batch, settings_.shape, device_);
    const bool is_capturing = runner_->is_capturing(stream);
    const bool is_captured = runner_->is_captured();
    Queries queries{api::count_query_tokens(arrays, settings_.shape), arrays.has_query_offsets};
    if (q_tokens) check_first_q(*q_tokens, queries);

    int64_t tokens = queries.tokens.value_or(0);
    if (!queries.tokens && !sizing_.is_declared()) {
      if (q_tokens) {
        tokens = *q_tokens;
      } else if (!is_capturing && !is_captured) {  // the plan may have to grow, so it must know
        tokens = api::fetch_query_tokens(arrays, settings_.shape, device_, stream);
      }
    }
    const plan::Extent capacity = sizing_.capacity_for(arrays, tokens);
    plan::Settings settings = settings_;
    settings.model = runner_->cost_model();
    const plan::Room room = sizing_.room_for(capacity, settings, is_captured);
    // The CPU's own workspace grows as needed, except where long rows would make it vast.
    const bool is_limited = !device_.is_cpu() || sizing_.workspace() || settings.batch_invariant;
    settings.limits = is_limited ? plan::limits_for(capacity, settings) : plan::Limits{};

    runner_->update(arrays, settings, room, stream);
    sizing_.grow_to(capacity);
    settings_ = settings;
    queries_ = queries;
    updates_in_a_graph_ = updates_in_a_graph_ || is_capturing;
  }

  void run(const Inputs& inputs, const Outputs& outputs, const RunOptions& options, Stream stream) {
    const std::scoped_lock lock(mutex_);
    const Problem problem = api::check_run(inputs, outputs, options, settings_.shape, device_);
    // A replay may have put any batch in the plan.
    if (!updates_in_a_graph_ && !fits(problem.tokens, queries_)) {
      plan::refuse({.kind = plan::Fault::Kind::other_q,
                    .value = problem.tokens,
                    .context = queries_.tokens.value_or(0)},
                   settings_.shape);
    }
    if (const auto& workspace = sizing_.workspace()) {
      api::check_workspace_is_apart(*workspace, inputs, outputs);
    }
    if (problem.tokens > 0) runner_->run(problem, stream);
  }

  void check(Stream stream) const {
    const std::scoped_lock lock(mutex_);
    plan::refuse(runner_->fault(stream), settings_.shape);
  }

  PlanStats stats(Stream stream) const {
    const std::scoped_lock lock(mutex_);
    return count(runner_->fetch(stream).planned);
  }

  std::string describe(Stream stream) const {
    const std::scoped_lock lock(mutex_);
    const plan::Fetched fetched = runner_->fetch(stream);
    return plan::describe(fetched.planned, count(fetched.planned));
  }

  bool is_on_cpu() const { return device_.is_cpu(); }

  bool serves(const Shape& shape, Device device) const {
    return shape == settings_.shape && device == device_ &&
           runner_->kernel() == cpu::current_isa().name;
  }

  size_t bytes_held() const { return runner_->bytes_held(); }

 private:
  struct Queries {
    std::optional<int64_t> tokens;  ///< absent if only the GPU knows
    bool has_offsets = false;
  };

  bool fits(int64_t q_tokens, const Queries& queries) const {
    if (!queries.tokens) return true;
    const bool may_be_padded = queries.has_offsets && sizing_.is_declared();
    return may_be_padded ? q_tokens >= *queries.tokens : q_tokens == *queries.tokens;
  }

  void check_first_q(int64_t q_tokens, const Queries& queries) const {
    if (fits(q_tokens, queries)) return;
    const int64_t tokens = queries.tokens.value_or(0);
    require(queries.has_offsets, "q has ", q_tokens, " tokens, but block_table and seq_lens have ",
            tokens, " requests. Pass one query token per request, or cu_seqlens_q.");
    fail("q has ", q_tokens, " tokens, but cu_seqlens_q ends at ", tokens,
         q_tokens < tokens
             ? ". Correct the offsets."
             : ". If q is padded, pass only its first rows, or plan with a capacity.");
  }

  PlanStats count(const plan::Planned& planned) const {
    PlanStats stats = plan::count(planned, settings_);
    stats.kernel = runner_->kernel();
    return stats;
  }

  mutable cpu::ForkSafeMutex mutex_;
  Device device_;
  std::unique_ptr<plan::Runner> runner_;
  plan::Settings settings_{};
  api::Sizing sizing_;
  Queries queries_;
  bool updates_in_a_graph_ = false;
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
    return std::make_unique<Plan::Impl>(cpu::make_runner(shape), device);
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

std::unique_ptr<Plan::Impl> make_plan(const Inputs& inputs, const Batch& batch,
                                      const PlanOptions& options, cuda::Lifetime lifetime,
                                      Stream stream) {
  const Shape shape = api::check_shape(inputs);
  const Device device = inputs.q.device;
  const plan::Settings settings = api::check_options(options, shape);
  const api::Sizing sizing(options, shape, device);
  auto plan =
      device.is_cpu()
          ? SparePlan::take(shape, device)
          : std::make_unique<Plan::Impl>(
                cuda::make_runner(device.index, shape, options.sm_margin, lifetime), device);
  plan->start(settings, sizing);
  plan->update(batch, inputs.q.shape[0], stream);
  return plan;
}

}  // namespace

Plan::Plan(const Inputs& inputs, const Batch& batch, const PlanOptions& options, Stream stream)
    : impl_(make_plan(inputs, batch, options, cuda::Lifetime::many_calls, stream)) {}

Plan::Plan(Plan&&) noexcept = default;
Plan& Plan::operator=(Plan&&) noexcept = default;
Plan::~Plan() { SparePlan::offer(std::move(impl_)); }

void Plan::update(const Batch& batch, Stream stream) { impl_->update(batch, {}, stream); }

void Plan::run(const Inputs& inputs, const Outputs& outputs, const RunOptions& options,
               Stream stream) {
  impl_->run(inputs, outputs, options, stream);
}

void Plan::check(Stream stream) const { impl_->check(stream); }
PlanStats Plan::stats(Stream stream) const { return impl_->stats(stream); }
std::string Plan::describe(Stream stream) const { return impl_->describe(stream); }

size_t workspace_bytes(const Inputs& inputs, const Batch& batch, const PlanOptions& options) {
  const Shape shape = api::check_shape(inputs);
  const Device device = inputs.q.device;
  const plan::Settings settings = api::check_options(options, shape);
  const plan::BatchArrays arrays = api::check_batch(batch, shape, device);
  const api::Sizing sizing({.capacity = options.capacity}, shape, device);
  const int64_t tokens = sizing.is_declared() ? 0 : inputs.q.shape[0];
  return api::Sizing::workspace_bytes(sizing.capacity_for(arrays, tokens), settings);
}

void paged_attention(const Inputs& inputs, const Batch& batch, const Outputs& outputs,
                     const PlanOptions& plan_options, const RunOptions& run_options,
                     Stream stream) {
  auto plan = make_plan(inputs, batch, plan_options, cuda::Lifetime::one_call, stream);
  plan->run(inputs, outputs, run_options, stream);
  SparePlan::offer(std::move(plan));
}

}  // namespace trunkline
