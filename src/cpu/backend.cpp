#include "cpu/backend.h"

#include <algorithm>
#include <array>
#include <new>

#include "cpu/claims.h"
#include "cpu/dispatch.h"
#include "cpu/threads.h"

namespace trunkline::cpu {
namespace {

constexpr std::align_val_t kAlignment{64};

/// Memory that only grows, and loses its contents when it does.
class Buffer {
 public:
  void reserve(size_t bytes) {
    if (bytes <= bytes_) return;
    memory_ = allocate(bytes);
    bytes_ = bytes;
  }

  std::byte* get() const { return static_cast<std::byte*>(memory_.get()); }
  size_t bytes() const { return bytes_; }

 private:
  std::shared_ptr<void> memory_;
  size_t bytes_ = 0;
};

class Runner final : public plan::Runner {
 public:
  explicit Runner(const Shape& shape)
      : shape_(shape), isa_(current_isa()), scratch_bytes_(isa_.kernels->scratch_bytes(shape)) {}

  std::string kernel() const override { return std::string(isa_.name); }

  plan::CostModel cost_model() const override {
    return {.narrow = isa_.kernels->narrow_loop(shape_),
            .wide = isa_.kernels->wide_loop(shape_),
            .max_narrow_cuts = INT32_MAX,
            .workers = thread_limit(),
            .shares_per_worker = 4,
            .min_share_ns = 6000,
            .crowded_bytes_per_ns = 20,
            .alone_bytes_per_ns = 30,
            .reread_bytes_per_ns = 45,
            .state_bytes_per_ns = 15,
            .item_ns = 500,
            .least_divided_rows = 48,
            .cache_bytes = 4 << 20};
  }

  bool is_capturing(Stream /*stream*/) const override { return false; }
  bool is_captured() const override { return false; }

  void update(const plan::BatchArrays& batch, const plan::Settings& settings,
              const plan::Room& room, Stream /*stream*/) override {
    // The two executors take turns, so that a failure leaves the current plan whole.
    plan::HostExecutor& spare = executors_[1 - current_];
    spare.rewind();
    const plan::Requests requests = plan::read_batch(spare, batch, settings);
    plan::refuse(requests.fault, shape_);
    const plan::Planned planned = plan::arrange(spare, requests, settings);

    const Tally& tally = *planned.work.tally;
    const int threads = std::min(thread_limit(), tally.workers);
    scratch_.reserve(threads * scratch_bytes_);
    if (room.workspace == nullptr) states_.reserve(Workspace::bytes(shape_, tally.states));
    workspace_ = Workspace::in(room.workspace == nullptr ? states_.get() : room.workspace, shape_,
                               tally.states);
    planned_ = planned;
    threads_ = threads;
    current_ = 1 - current_;
  }

  Work work() const override { return planned_.work; }

  void run(const Problem& problem, const AppendProblem* append, Stream /*stream*/) override {
    if (append != nullptr) cpu::append(*append);
    const Kernels& kernels = *isa_.kernels;
    const Job job{problem, planned_.work, workspace_};
    const Tally& tally = *job.work.tally;
    const int32_t vectors = job.rows_for_merge() * shape_.q_heads;
    const int32_t per_merge = ceil_div(vectors, std::max(tally.shares, tally.workers));
    Claims claims(job.work);
    Tickets merges(ceil_div(vectors, per_merge));

    // Any thread may run any share: each item has its own states, so the bits do not depend on it.
    in_parallel(std::min(threads_, thread_limit()), [&](int thread, auto wait_for_all) {
      kernels.attend(job, claims.source(), scratch_.get() + thread * scratch_bytes_);
      if (job.needs_no_merge()) return;
      wait_for_all();
      merges.take_each([&](int64_t ticket) {
        const auto first = static_cast<int32_t>(ticket) * per_merge;
        kernels.merge_stored(job, {first, std::min(first + per_merge, vectors)});
      });
    });
  }

  plan::Fault fault(Stream /*stream*/) override { return {}; }
  plan::Fetched fetch(Stream /*stream*/) override { return {planned_, {}}; }

  size_t bytes_held() const override {
    return executors_[0].bytes_held() + executors_[1].bytes_held() + scratch_.bytes() +
           states_.bytes();
  }

 private:
  Shape shape_;
  const Isa& isa_;
  size_t scratch_bytes_;
  std::array<plan::HostExecutor, 2> executors_;
  int current_ = 0;
  plan::Planned planned_;
  Workspace workspace_;
  int threads_ = 1;
  Buffer scratch_;
  Buffer states_;
};

/// Calls `visit` on each index below `count`, on as many threads as `elements` in all are worth.
template <class Visit>
void for_each(int64_t count, int64_t elements, Visit visit) {
  constexpr int64_t kElementsPerThread = 1 << 16;
  const int64_t threads = std::min({elements / kElementsPerThread, count, int64_t{thread_limit()}});
  Tickets tickets(count);
  in_parallel(static_cast<int>(threads), [&](int, auto) { tickets.take_each(visit); });
}

}  // namespace

std::shared_ptr<void> allocate(size_t bytes) {
  return {::operator new(bytes, kAlignment),
          [](void* memory) { ::operator delete(memory, kAlignment); }};
}

std::unique_ptr<plan::Runner> make_runner(const Shape& shape) {
  return std::make_unique<Runner>(shape);
}

void merge(const MergeProblem& problem) {
  const Kernels& kernels = *current_isa().kernels;
  for_each(problem.tokens, problem.parts * problem.tokens * problem.heads * problem.dim,
           [&](int64_t token) { kernels.merge_given(problem, token); });
}

// By head, so that of two tokens with one slot the later always wins.
void append(const AppendProblem& problem) {
  const Kernels& kernels = *current_isa().kernels;
  const int64_t per_token =
      problem.kv_heads * (problem.k.dim + problem.v.dim) + int64_t{problem.q.heads} * problem.q.dim;
  for_each(problem.heads(), problem.tokens * per_token,
           [&](int64_t head) { kernels.append_head(problem, head); });
}

}  // namespace trunkline::cpu
