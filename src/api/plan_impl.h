// A plan on any device: what it checks before its runner plans or runs.
#pragma once

#include <mutex>

#include "api/appending.h"
#include "api/batch.h"
#include "api/checks.h"
#include "api/sizing.h"
#include "core/require.h"
#include "cpu/dispatch.h"
#include "cpu/threads.h"
#include "plan/report.h"
#include "plan/runner.h"
#include "trunkline/trunkline.h"

namespace trunkline {

class Plan::Impl {
 public:
  explicit Impl(std::unique_ptr<plan::Runner> runner) : runner_(std::move(runner)) {}

  void start(const api::Purpose& purpose, const api::Sizing& sizing) {
    purpose_ = purpose;
    sizing_ = sizing;
  }

  const api::Purpose& purpose() const { return purpose_; }

  /// `q_tokens` is how many q has, where it is at hand.
  void update(const plan::BatchArrays& arrays, std::optional<int64_t> q_tokens, Stream stream) {
    const std::scoped_lock lock(mutex_);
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

}  // namespace trunkline
