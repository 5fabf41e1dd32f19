// How the CPU's threads divide a backward pass.
//
// A task is a block of query rows under one KV head. It owns their dQ, and adds to the dK and dV
// of the keys that they see. The tasks of one sequence and head form a chain, and add to each tile
// of keys in the chain's order. So the bits depend neither on timing nor on the number of threads,
// and yet a single head keeps many threads busy, each one tile behind the one before.
//
// A short sequence has one task for each head, and so needs no order. Its sums stay with its
// thread, which takes a run of such tasks and fetches the rows of each during the one before.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <thread>
#include <vector>

#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "cpu/threads.h"

namespace trunkline::cpu {
namespace {

constexpr double kScoresPerThread = 1 << 12;
constexpr int32_t kShortKeys = 256;
constexpr int64_t kLongestRun = 16;  ///< of short tasks
constexpr int64_t kLeastRuns = 16;   ///< for each thread, where there are tasks enough

struct Chain {
  int32_t request;
  int32_t kv_head;
  int32_t tasks;
  int64_t first_task = 0;
};

/// A task's place in the order in which threads take them.
struct Turn {
  int32_t chain;
  int32_t number;
};

struct alignas(64) Counter {
  std::atomic<int32_t> value = 0;
};

/// Only for a thread that took an earlier turn, and so is running.
void wait_until(const Counter& counter, int32_t least) {
  while (counter.value.load(std::memory_order_acquire) < least) std::this_thread::yield();
}

class Pass {
 public:
  Pass(const BackwardProblem& problem, std::span<const Sequence> sequences)
      : problem_(problem),
        sequences_(sequences),
        kernels_(*current_isa().kernels->backward),
        scratch_bytes_(kernels_.scratch_bytes(problem.shape)) {
    list_chains();
    list_turns();
    tiles_done_ = std::vector<Counter>(turns_.size());
    tasks_done_ = std::vector<Counter>(chains_.size());

    // The longest sequences come first, so each slot's first is its largest.
    const int32_t short_keys = shorts_.empty() ? 0 : sequences[shorts_[0]].keys.size();
    thread_bytes_ = scratch_bytes_ + kernels_.sums_bytes(problem.shape, short_keys);
    size_t bytes = threads_ * thread_bytes_;
    for (size_t i = 0; i < std::min<size_t>(2 * threads_, chains_.size()); ++i) {
      slots_.push_back(bytes);
      bytes += kernels_.sums_bytes(problem.shape, sequences[chains_[i].request].keys.size());
    }
    memory_ = allocate(bytes);
    if (problem.d_sink_logits.data != nullptr) {
      terms_ =
          std::make_unique<RowTerms[]>(size_t{1} * problem.q_tokens.count * problem.shape.q_heads);
    }
  }

  void run() {
    Tickets turns(std::ssize(turns_));
    Tickets runs(ceil_div(short_tasks(), run_tasks_));
    Tickets gaps(threads_);
    in_parallel(threads_, [&](int thread, auto /*wait_for_all*/) {
      std::byte* own = memory_at(thread * thread_bytes_);
      turns.take_each([&](int64_t turn) { take(turns_[turn], own); });
      take_short_tasks(runs, own);
      gaps.take_each([&](int64_t first) {
        for (int64_t i = first; i <= std::ssize(sequences_); i += threads_) clear_gaps_before(i);
      });
    });
    if (problem_.d_sink_logits.data != nullptr) kernels_.sum_sinks(problem_, terms_.get());
  }

 private:
  void list_chains() {
    const Shape& shape = problem_.shape;
    std::vector<int32_t> requests(sequences_.size());
    std::iota(requests.begin(), requests.end(), 0);
    std::ranges::stable_sort(requests, std::greater{},
                             [&](int32_t i) { return sequences_[i].keys.size(); });
    double scores = 0;
    int64_t all_tasks = 0;
    for (const int32_t request : requests) {
      const auto [queries, keys] = sequences_[request];
      if (queries.empty() && keys.empty()) continue;
      const int32_t tasks = greater(ceil_div(queries.size() * shape.group(), kBackwardRows), 1);
      if (tasks == 1 && keys.size() <= kShortKeys) {
        shorts_.push_back(request);
      } else {
        for (int32_t head = 0; head < shape.kv_heads; ++head, all_tasks += tasks) {
          chains_.push_back({request, head, tasks, all_tasks});
        }
      }
      // Laying out a row or a key costs about as much as this many scores.
      constexpr double kSetUp = 8;
      scores += (queries.size() + kSetUp) * (keys.size() + kSetUp) * shape.q_heads;
    }
    const double worth =
        std::min(scores / kScoresPerThread, static_cast<double>(all_tasks + short_tasks()));
    threads_ = static_cast<int>(std::clamp<double>(worth, 1, thread_limit()));
    run_tasks_ = std::clamp<int64_t>(short_tasks() / (kLeastRuns * threads_), 1, kLongestRun);
  }

  int64_t short_tasks() const { return std::ssize(shorts_) * problem_.shape.kv_heads; }

  void take_short_tasks(Tickets& runs, std::byte* scratch) const {
    const int64_t count = short_tasks();
    for (std::optional<int64_t> run = runs.take(); run;) {
      const int64_t first = *run * run_tasks_;
      const int64_t end = lesser(first + run_tasks_, count);
      // Near the end, a thread that held two runs could leave another idle.
      const bool looks_ahead = count - end > 2 * threads_ * run_tasks_;
      if (looks_ahead) run = runs.take();
      const int64_t after = looks_ahead && run ? *run * run_tasks_ : end - 1;
      for (int64_t i = first; i < end; ++i) take_short(i, i + 1 < end ? i + 1 : after, scratch);
      if (!looks_ahead) run = runs.take();
    }
  }

  /// `next` is `index` itself where the thread's next task is not known.
  void take_short(int64_t index, int64_t next, std::byte* scratch) const {
    const auto task_at = [&, heads = problem_.shape.kv_heads](int64_t i) {
      return whole_task(shorts_[i / heads], static_cast<int32_t>(i % heads),
                        scratch + scratch_bytes_);
    };
    BackwardTask task = task_at(index);
    if (next != index) {
      const BackwardTask coming = task_at(next);
      task.lead = {coming.sequence.queries.begin - task.sequence.queries.begin,
                   coming.sequence.keys.begin - task.sequence.keys.begin,
                   coming.kv_head - task.kv_head};
    }
    kernels_.clear_sums(problem_.shape, task.sequence.keys.size(), task.sums);
    kernels_.run(problem_, task, scratch);
    kernels_.write_sums(problem_, task);
  }

  /// All rows of a sequence under one head, waiting for nothing.
  BackwardTask whole_task(int32_t request, int32_t kv_head, void* sums) const {
    constexpr int32_t kRowsAhead = 12;
    const Sequence& sequence = sequences_[request];
    const int32_t group = problem_.shape.group();
    return {.request = request,
            .sequence = sequence,
            .kv_head = kv_head,
            .rows = {0, sequence.queries.size() * group},
            .sums = sums,
            .terms = terms_.get(),
            .order = {
                .wait = [](void*, int32_t) {}, .finish = [](void*, int32_t) {}, .context = nullptr},
            .lead = {.queries = ceil_div(kRowsAhead, group), .keys = kRowsAhead, .kv_heads = 0}};
  }

  /// As many chains as threads go side by side, so that a task seldom waits for the one before.
  void list_turns() {
    const auto count = static_cast<int32_t>(chains_.size());
    for (int32_t first = 0; first < count; first += threads_) {
      const auto wave = std::span(chains_).subspan(first, lesser(threads_, count - first));
      const int32_t most = std::ranges::max(wave, {}, &Chain::tasks).tasks;
      for (int32_t number = 0; number < most; ++number) {
        for (int32_t i = 0; i < std::ssize(wave); ++i) {
          if (number < wave[i].tasks) turns_.push_back({first + i, number});
        }
      }
    }
  }

  /// A chain starts with the last rows. No task then sees further than the one before it, and under
  /// a causal mask the longest come first.
  void take(Turn turn, void* scratch) {
    const Chain& chain = chains_[turn.chain];
    BackwardTask task =
        whole_task(chain.request, chain.kv_head, memory_at(slots_[turn.chain % slots_.size()]));
    const int32_t each = round_up(ceil_div(task.rows.end, chain.tasks), kBackwardRowMultiple);
    const int32_t first_row = (chain.tasks - 1 - turn.number) * each;
    task.rows = task.rows.intersect({first_row, first_row + each});
    task.order.context = &tiles_done_[chain.first_task + turn.number];
    task.order.finish = finish_tile;
    if (turn.number > 0) task.order.wait = wait_for_task_before;

    if (turn.number == 0) {
      if (const auto before = turn.chain - std::ssize(slots_); before >= 0) {
        wait_until(tasks_done_[before], chains_[before].tasks + 1);
      }
      kernels_.clear_sums(problem_.shape, task.sequence.keys.size(), task.sums);
    }
    kernels_.run(problem_, task, scratch);
    std::atomic<int32_t>& done = tasks_done_[turn.chain].value;
    if (++done < chain.tasks) return;
    kernels_.write_sums(problem_, task);
    ++done;  // the slot is free
  }

  static void wait_for_task_before(void* own, int32_t tile) {
    wait_until(static_cast<const Counter*>(own)[-1], tile + 1);
  }

  static void finish_tile(void* own, int32_t tile) {
    static_cast<Counter*>(own)->value.store(tile + 1, std::memory_order_release);
  }

  /// The tokens between sequences i - 1 and i belong to neither.
  void clear_gaps_before(int64_t i) const {
    const Shape& shape = problem_.shape;
    const auto clear = [&](const TokenArray& array, Range Sequence::*side, int32_t tokens,
                           int32_t heads, int32_t dim) {
      const int size = size_of(shape.q_dtype);
      const int32_t end = i == std::ssize(sequences_) ? tokens : (sequences_[i].*side).begin;
      for (int32_t token = i == 0 ? 0 : (sequences_[i - 1].*side).end; token < end; ++token) {
        for (int32_t head = 0; head < heads; ++head) {
          std::memset(static_cast<std::byte*>(array.data) + array.offset(token, head) * size, 0,
                      dim * size);
        }
      }
    };
    clear(problem_.d_q, &Sequence::queries, problem_.q_tokens.count, shape.q_heads, shape.qk_dim);
    clear(problem_.d_k, &Sequence::keys, problem_.k_tokens.count, shape.kv_heads, shape.qk_dim);
    clear(problem_.d_v, &Sequence::keys, problem_.k_tokens.count, shape.kv_heads, shape.v_dim);
  }

  std::byte* memory_at(size_t offset) const {
    return static_cast<std::byte*>(memory_.get()) + offset;
  }

  const BackwardProblem& problem_;
  std::span<const Sequence> sequences_;
  const BackwardKernels& kernels_;
  size_t scratch_bytes_;
  size_t thread_bytes_ = 0;  ///< its scratch, then the sums of its short tasks
  int threads_ = 1;
  std::vector<int32_t> shorts_;  ///< requests
  int64_t run_tasks_ = 1;
  std::vector<Chain> chains_;
  std::vector<Turn> turns_;
  std::vector<Counter> tiles_done_;  ///< by task: one past the last tile that it has added to
  std::vector<Counter> tasks_done_;  ///< by chain, and one more once its sums are written
  /// Where the fp32 sums of dK and dV lie. Chains use them in turn, so they stay in the cache.
  std::vector<size_t> slots_;
  std::shared_ptr<void> memory_;
  std::unique_ptr<RowTerms[]> terms_;  ///< null if no sink needs them
};

}  // namespace

void backward(const BackwardProblem& problem, std::span<const Sequence> sequences) {
  Pass(problem, sequences).run();
}

}  // namespace trunkline::cpu
