#include <algorithm>
#include <mutex>
#include <vector>

#include "api/appending.h"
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
  explicit Impl(std::unique_ptr<plan::Runner> runner) : runner_(std::move(runner)) {}

  void start(const api::Purpose& purpose, const api::Sizing& sizing) {
    purpose_ = purpose;
    sizing_ = sizing;
  }

  /// `q_tokens` is how many q has, where it is at hand.
  void update(const Batch& batch, std::optional<int64_t> q_tokens, Stream stream) {
    const std::scoped_lock lock(mutex_);
    const plan::BatchArrays arrays = api::check_batch(batch, purpose_);
    const bool is_capturing = runner_->is_capturing(stream);
    const bool is_captured = runner_->is_captured();
    const Queries queries{api::count_query_tokens(arrays, shape()), arrays.size,
                          arrays.cu_seqlens_q.is_given};
    if (q_tokens) check_first_q(*q_tokens, queries);

    int64_t tokens = queries.tokens.value_or(0);
    if (!queries.tokens && !sizing_.is_declared()) {
      if (q_tokens) {
        tokens = *q_tokens;
      } else if (!is_capturing && !is_captured) {  // the plan may have to grow, so it must know
        tokens = api::fetch_query_tokens(arrays, shape(), purpose_.device, stream);
      }
    }
    const plan::Extent capacity = sizing_.capacity_for(arrays, tokens);
    plan::Settings settings = purpose_.settings;
    settings.model = runner_->cost_model();
    const plan::Room room = sizing_.room_for(capacity, settings, is_captured);
    // The CPU's own workspace grows as needed, except where long rows would make it vast.
    const bool is_limited = !is_on_cpu() || sizing_.workspace() || settings.batch_invariant;
    settings.limits = is_limited ? plan::limits_for(capacity, settings) : plan::Limits{};
    // Only through one of these can two requests hold the same page.
    if (!arrays.block_table.is_given && !arrays.batch_index.is_given) settings.share = false;

    runner_->update(arrays, settings, room, stream);
    sizing_.grow_to(capacity);
    queries_ = queries;
    updates_in_a_graph_ = updates_in_a_graph_ || is_capturing;
  }

  void run(const Inputs& inputs, const Outputs& outputs, const RunOptions& options, Stream stream) {
    const std::scoped_lock lock(mutex_);
    // A replay may have put any batch in the plan.
    const auto requests = updates_in_a_graph_ ? std::nullopt : std::optional(queries_.requests);
    auto [problem, append] =
        api::check_run(inputs, outputs, options, purpose_, requests, sizing_.workspace());
    if (!updates_in_a_graph_ && !fits(problem.tokens, queries_)) {
      plan::refuse({.kind = plan::Fault::Kind::other_q,
                    .value = problem.tokens,
                    .context = queries_.tokens.value_or(0)},
                   shape());
    }
    if (problem.tokens == 0) return;
    if (append) append->work = runner_->work();
    if (is_on_cpu()) {
      if (append) api::check_places(*append);
      if (options.tree_mask) api::check_tree_width(problem.scoring, runner_->work());
    }
    runner_->run(problem, append ? &*append : nullptr, stream);
  }

  void check(Stream stream) const {
    const std::scoped_lock lock(mutex_);
    plan::refuse(runner_->fault(stream), shape());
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

  PlanRanges ranges() const {
    const std::scoped_lock lock(mutex_);
    require(is_on_cpu(), "the plan is on a GPU, which keeps its ranges. Make it for CPU arrays.");
    return plan::list_ranges(runner_->fetch(nullptr).planned, shape().page_size);
  }

  bool is_on_cpu() const { return purpose_.device.is_cpu(); }

  bool serves_on_cpu(const Shape& other) const {
    return other == shape() && runner_->kernel() == cpu::current_isa().name;
  }

  size_t bytes_held() const { return runner_->bytes_held(); }

 private:
  struct Queries {
    std::optional<int64_t> tokens;  ///< absent if only the GPU knows
    int64_t requests = 0;
    bool has_offsets = false;
  };

  const Shape& shape() const { return purpose_.settings.shape; }

  bool fits(int64_t q_tokens, const Queries& queries) const {
    if (!queries.tokens) return true;
    const bool may_be_padded = queries.has_offsets && sizing_.is_declared();
    return may_be_padded ? q_tokens >= *queries.tokens : q_tokens == *queries.tokens;
  }

  void check_first_q(int64_t q_tokens, const Queries& queries) const {
    if (fits(q_tokens, queries)) return;
    const int64_t tokens = queries.tokens.value_or(0);
    if (const auto each = purpose_.form.sequence_tokens) {
      fail("q has ", q_tokens / greater<int64_t>(*each, 1),
           " sequences, but the other arguments have ", queries.requests,
           " requests. Give each request one.");
    }
    require(queries.has_offsets, "q has ", q_tokens, " tokens, but the other arguments have ",
            tokens, " requests. Pass one query token per request, or cu_seqlens_q.");
    fail("q has ", q_tokens, " tokens, but cu_seqlens_q ends at ", tokens,
         q_tokens < tokens
             ? ". Correct the offsets."
             : ". If q is padded, pass only its first rows, or plan with a capacity.");
  }

  PlanStats count(const plan::Planned& planned) const {
    PlanStats stats = plan::count(planned, purpose_.settings);
    stats.kernel = runner_->kernel();
    return stats;
  }

  mutable cpu::ForkSafeMutex mutex_;
  std::unique_ptr<plan::Runner> runner_;
  api::Purpose purpose_{};
  api::Sizing sizing_;
  Queries queries_;
  bool updates_in_a_graph_ = false;
};

namespace {

/// This thread's T. Null once that is destroyed, since other destructors may still call us.
template <class T>
T* of_this_thread() {
  thread_local bool has_ended = false;
  struct Holder {
    T value;
    ~Holder() { has_ended = true; }
  };
  if (has_ended) return nullptr;
  thread_local Holder holder;
  return &holder.value;
}

/// Faulting in fresh memory takes longer than planning, or than a small call. So each thread keeps
/// the last CPU plan that it dropped, unless that is large, as the home of its next. A GPU's memory
/// comes from a pool.
class SparePlan {
 public:
  static std::unique_ptr<Plan::Impl> take(const Shape& shape) {
    auto* spare = of_this_thread<SparePlan>();
    if (spare && spare->plan_ && spare->plan_->serves_on_cpu(shape)) return std::move(spare->plan_);
    return std::make_unique<Plan::Impl>(cpu::make_runner(shape));
  }

  static void offer(std::unique_ptr<Plan::Impl> plan) {
    constexpr size_t kMaxBytes = size_t{32} << 20;
    if (!plan || !plan->is_on_cpu() || plan->bytes_held() > kMaxBytes) return;
    if (auto* spare = of_this_thread<SparePlan>()) spare->plan_ = std::move(plan);
  }

 private:
  std::unique_ptr<Plan::Impl> plan_;
};

std::unique_ptr<Plan::Impl> make_plan(const api::Purpose& purpose, const Batch& batch,
                                      const PlanOptions& options, cuda::Lifetime lifetime,
                                      Stream stream) {
  const Shape& shape = purpose.settings.shape;
  const api::Sizing sizing(options, shape, purpose.device);
  auto plan = purpose.device.is_cpu()
                  ? SparePlan::take(shape)
                  : std::make_unique<Plan::Impl>(cuda::make_runner(purpose.device.index, shape,
                                                                   options.sm_margin, lifetime));
  plan->start(purpose, sizing);
  plan->update(batch, purpose.q_tokens, stream);
  return plan;
}

/// On a GPU, planning a prefill can take as long as running it. A batch without arrays follows from
/// shapes alone, so each thread keeps its last few such plans, for the next layer.
class RecentPlans {
 public:
  /// Null if the plan is not of that kind.
  static Plan::Impl* find_or_make(const api::Purpose& purpose, const Batch& batch,
                                  const PlanOptions& options, Stream stream) {
    if (purpose.device.is_cpu() || options.capacity || options.workspace) return nullptr;
    const plan::BatchArrays arrays = api::check_batch(batch, purpose);
    const plan::Extent extent{arrays.size, purpose.q_tokens, arrays.table_entries()};
    if (arrays.any([](const IndexArray& array) { return array.is_given; }) ||
        api::Sizing::workspace_bytes(extent, purpose.settings) > kMaxWorkspaceBytes ||
        cuda::is_capturing(purpose.device.index, stream)) {
      return nullptr;
    }

    auto* recent = of_this_thread<RecentPlans>();
    if (recent == nullptr) return nullptr;
    std::vector<Entry>& entries = recent->entries_;
    const Key key{purpose, options.sm_margin, cuda::kernel_name(purpose.device.index), stream};
    const auto known = std::ranges::find(entries, key, &Entry::key);
    if (known != entries.end()) return known->plan.get();
    if (entries.size() == kMaxPlans) entries.erase(entries.begin());
    entries.push_back(
        {key, make_plan(purpose, batch, options, cuda::Lifetime::many_calls, stream)});
    return entries.back().plan.get();
  }

 private:
  static constexpr size_t kMaxPlans = 2;  // layers with and without a window often alternate
  static constexpr size_t kMaxWorkspaceBytes = size_t{128} << 20;

  struct Key {
    api::Purpose purpose;
    int sm_margin;
    std::string_view kernel;
    Stream stream;

    friend bool operator==(const Key&, const Key&) = default;
  };

  struct Entry {
    Key key;
    std::unique_ptr<Plan::Impl> plan;
  };

  std::vector<Entry> entries_;
};

}  // namespace

Plan::Plan(const Inputs& inputs, const Batch& batch, const PlanOptions& options, Stream stream)
    : impl_(make_plan(api::check_plan(inputs, batch, options), batch, options,
                      cuda::Lifetime::many_calls, stream)) {}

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
PlanRanges Plan::ranges() const { return impl_->ranges(); }

size_t workspace_bytes(const Inputs& inputs, const Batch& batch, const PlanOptions& options) {
  const api::Purpose purpose = api::check_plan(inputs, batch, options);
  const plan::BatchArrays arrays = api::check_batch(batch, purpose);
  const api::Sizing sizing({.capacity = options.capacity}, purpose.settings.shape, purpose.device);
  const int64_t tokens = sizing.is_declared() ? 0 : purpose.q_tokens;
  return api::Sizing::workspace_bytes(sizing.capacity_for(arrays, tokens), purpose.settings);
}

void paged_attention(const Inputs& inputs, const Batch& batch, const Outputs& outputs,
                     const PlanOptions& plan_options, const RunOptions& run_options,
                     Stream stream) {
  const api::Purpose purpose = api::check_plan(inputs, batch, plan_options);
  if (Plan::Impl* recent = RecentPlans::find_or_make(purpose, batch, plan_options, stream)) {
    return recent->run(inputs, outputs, run_options, stream);
  }
  auto plan = make_plan(purpose, batch, plan_options, cuda::Lifetime::one_call, stream);
  plan->run(inputs, outputs, run_options, stream);
  SparePlan::offer(std::move(plan));
}

}  // namespace trunkline
