// How the CPU's threads divide a backward pass.
//
// A task is a block of query rows under one KV head. It owns their dQ, and adds to the dK and dV
// of the keys that they see.
#pragma once

#include <algorithm>
#include <span>
#include <thread>
#include <vector>

#include "cpu/backward_kernels.h"
#include "cpu/threads.h"

namespace trunkline::cpu {

/// What all tasks of a pass have in common.
struct BackwardPass {
  const BackwardProblem& problem;
  std::span<const Sequence> sequences;
  const BackwardKernels& kernels;
  RowTerms* terms;

  /// Under each head. One without queries still writes its keys' zeros.
  int32_t count_tasks(int32_t request) const {
    const int32_t rows = sequences[request].queries.size() * problem.shape.group();
    return greater(ceil_div(rows, kBackwardRows), 1);
  }

  size_t sums_bytes(int32_t request) const {
    return kernels.sums_bytes(problem.shape, sequences[request].keys.size());
  }

  /// All rows of a sequence under one head, waiting for nothing.
  BackwardTask whole_task(int32_t request, int32_t kv_head, void* sums) const {
    constexpr int32_t kRowsAhead = 12;
    const Sequence& sequence = sequences[request];
    const int32_t group = problem.shape.group();
    return {.request = request,
            .sequence = sequence,
            .kv_head = kv_head,
            .rows = {0, sequence.queries.size() * group},
            .sums = sums,
            .terms = terms,
            .order = {
                .wait = [](void*, int32_t) {}, .finish = [](void*, int32_t) {}, .context = nullptr},
            .lead = {.queries = ceil_div(kRowsAhead, group), .keys = kRowsAhead, .kv_heads = 0}};
  }
};

/// The tasks of one sequence and head form a chain, and add to each tile of keys in the chain's
/// order. So the bits depend neither on timing nor on the number of threads, and yet a single head
/// keeps many threads busy, each one tile behind the one before.
class Chains {
 public:
  /// `requests` have the most keys first, so each slot's first chain is its largest.
  Chains(const BackwardPass& pass, std::span<const int32_t> requests, int threads)
      : pass_(pass),
        chains_(list_chains(pass, requests)),
        turns_(list_turns(chains_, threads)),
        tickets_(std::ssize(turns_)),
        tiles_done_(turns_.size()),
        tasks_done_(chains_.size()) {
    for (size_t i = 0; i < std::min<size_t>(2 * threads, chains_.size()); ++i) {
      slots_.push_back(sums_bytes_);
      sums_bytes_ += pass.sums_bytes(chains_[i].request);
    }
  }

  /// Of all threads together.
  size_t sums_bytes() const { return sums_bytes_; }

  void take_each(void* scratch, std::byte* sums) {
    tickets_.take_each([&](int64_t turn) { take(turns_[turn], scratch, sums); });
  }

 private:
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
  static void wait_until(const Counter& counter, int32_t least) {
    while (counter.value.load(std::memory_order_acquire) < least) std::this_thread::yield();
  }

  static std::vector<Chain> list_chains(const BackwardPass& pass,
                                        std::span<const int32_t> requests) {
    std::vector<Chain> chains;
    int64_t first_task = 0;
    for (const int32_t request : requests) {
      const int32_t tasks = pass.count_tasks(request);
      for (int32_t head = 0; head < pass.problem.shape.kv_heads; ++head, first_task += tasks) {
        chains.push_back({request, head, tasks, first_task});
      }
    }
    return chains;
  }

  /// As many chains as threads go side by side, so that a task seldom waits for the one before.
  static std::vector<Turn> list_turns(std::span<const Chain> chains, int threads) {
    std::vector<Turn> turns;
    const auto count = static_cast<int32_t>(chains.size());
    for (int32_t first = 0; first < count; first += threads) {
      const auto wave = chains.subspan(first, lesser(threads, count - first));
      const int32_t most = std::ranges::max(wave, {}, &Chain::tasks).tasks;
      for (int32_t number = 0; number < most; ++number) {
        for (int32_t i = 0; i < std::ssize(wave); ++i) {
          if (number < wave[i].tasks) turns.push_back({first + i, number});
        }
      }
    }
    return turns;
  }

  /// A chain starts with the last rows. No task then sees further than the one before it, and under
  /// a causal mask the longest come first.
  void take(Turn turn, void* scratch, std::byte* sums) {
    const Chain& chain = chains_[turn.chain];
    BackwardTask task =
        pass_.whole_task(chain.request, chain.kv_head, sums + slots_[turn.chain % slots_.size()]);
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
      pass_.kernels.clear_sums(pass_.problem.shape, task.sequence.keys.size(), task.sums);
    }
    pass_.kernels.run(pass_.problem, task, scratch);
    std::atomic<int32_t>& done = tasks_done_[turn.chain].value;
    if (++done < chain.tasks) return;
    pass_.kernels.write_sums(pass_.problem, task);
    ++done;  // the slot is free
  }

  static void wait_for_task_before(void* own, int32_t tile) {
    wait_until(static_cast<const Counter*>(own)[-1], tile + 1);
  }

  static void finish_tile(void* own, int32_t tile) {
    static_cast<Counter*>(own)->value.store(tile + 1, std::memory_order_release);
  }

  const BackwardPass& pass_;
  std::vector<Chain> chains_;
  std::vector<Turn> turns_;
  Tickets tickets_;
  std::vector<Counter> tiles_done_;  ///< by task: one past the last tile that it has added to
  std::vector<Counter> tasks_done_;  ///< by chain, and one more once its sums are written
  /// Where the fp32 sums of dK and dV lie. Chains use them in turn, so they stay in the cache.
  std::vector<size_t> slots_;
  size_t sums_bytes_ = 0;
};

/// A short sequence has one task for each head, and so needs no order. Its sums stay with its
/// thread, which takes a run of such tasks and fetches the rows of each during the one before.
class ShortTasks {
 public:
  static bool takes(const BackwardPass& pass, int32_t request) {
    return pass.count_tasks(request) == 1 && pass.sequences[request].keys.size() <= kMostKeys;
  }

  /// `requests` have the most keys first.
  ShortTasks(const BackwardPass& pass, std::span<const int32_t> requests, int threads)
      : pass_(pass),
        requests_(requests),
        threads_(threads),
        count_(std::ssize(requests) * pass.problem.shape.kv_heads),
        run_tasks_(std::clamp<int64_t>(count_ / (kLeastRuns * threads), 1, kLongestRun)),
        runs_(ceil_div(count_, run_tasks_)) {}

  /// Of one thread.
  size_t sums_bytes() const { return requests_.empty() ? 0 : pass_.sums_bytes(requests_[0]); }

  void take_each(void* scratch, void* sums) {
    for (std::optional<int64_t> run = runs_.take(); run;) {
      const int64_t first = *run * run_tasks_;
      const int64_t end = lesser(first + run_tasks_, count_);
      // Near the end, a thread that held two runs could leave another idle.
      const bool looks_ahead = count_ - end > 2 * threads_ * run_tasks_;
      if (looks_ahead) run = runs_.take();
      const int64_t after = looks_ahead && run ? *run * run_tasks_ : end - 1;
      for (int64_t i = first; i < end; ++i) take(i, i + 1 < end ? i + 1 : after, scratch, sums);
      if (!looks_ahead) run = runs_.take();
    }
  }

 private:
  static constexpr int32_t kMostKeys = 256;
  static constexpr int64_t kLongestRun = 16;
  static constexpr int64_t kLeastRuns = 16;  ///< for each thread, where there are tasks enough

  /// `next` is `index` itself where the thread's next task is not known.
  void take(int64_t index, int64_t next, void* scratch, void* sums) const {
    const auto task_at = [&, heads = pass_.problem.shape.kv_heads](int64_t i) {
      return pass_.whole_task(requests_[i / heads], static_cast<int32_t>(i % heads), sums);
    };
    BackwardTask task = task_at(index);
    if (next != index) {
      const BackwardTask coming = task_at(next);
      task.lead = {coming.sequence.queries.begin - task.sequence.queries.begin,
                   coming.sequence.keys.begin - task.sequence.keys.begin,
                   coming.kv_head - task.kv_head};
    }
    pass_.kernels.clear_sums(pass_.problem.shape, task.sequence.keys.size(), task.sums);
    pass_.kernels.run(pass_.problem, task, scratch);
    pass_.kernels.write_sums(pass_.problem, task);
  }

  const BackwardPass& pass_;
  std::span<const int32_t> requests_;
  int64_t threads_;
  int64_t count_;
  int64_t run_tasks_;
  Tickets runs_;
};

}  // namespace trunkline::cpu
