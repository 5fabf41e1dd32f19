// The planner's primitives, on a thread block. plan/host_executor.h defines them.
//
// Every thread makes every call, and each step ends with a barrier. A step is short and waits for
// its loads, so arrays lie in shared memory for as long as that has room.
#pragma once

#include "cuda/elements.cuh"
#include "plan/kept.h"

namespace trunkline::cuda {

/// The steps that need no memory of their own.
class BlockSteps {
 public:
  /// At the start of dynamic shared memory: a value from each warp.
  static constexpr size_t kSharedBytes = kWarpSize * sizeof(int64_t);

  template <class Function>
  TL_DEVICE static void once(Function function) {
    if (ptx::thread_index() == 0) function();
    ptx::sync_block();
  }

  template <class Function>
  TL_DEVICE static void for_each(int32_t count, Function function) {
    for_own(count, function);
    ptx::sync_block();
  }

  template <class Function>
  TL_DEVICE static void expand(const int64_t* sums, int32_t count, Function function) {
    for_each(static_cast<int32_t>(sums[count]), [&](int32_t j) {
      function(first_where({0, count}, [&](int32_t i) { return sums[i + 1] > j; }), j);
    });
  }

  /// It never stops early, so that its loads can be in flight together.
  template <int kUnroll = 1, class Test>
  TL_DEVICE static int32_t find_first(int32_t count, Test test) {
    int32_t first = count;
    for (int32_t base = ptx::thread_index(); base < count; base += kUnroll * ptx::block_threads()) {
#pragma unroll
      for (int step = 0; step < kUnroll; ++step) {
        const int32_t i = lesser(base + step * ptx::block_threads(), count - 1);
        first = lesser(first, test(i) ? i : count);
      }
    }
    // Most searches are for faults, and find none.
    return ptx::sync_block_any(first < count) ? reduce<int32_t, Least>(first, count) : count;
  }

  template <class Test>
  TL_DEVICE static bool any(int32_t count, Test test) {
    bool found = false;
    for_own(count, [&](int32_t i) { found = found || test(i); });
    return ptx::sync_block_any(found);
  }

  template <class Value>
  TL_DEVICE static int64_t sum(int32_t count, Value value) {
    int64_t total = 0;
    for_own(count, [&](int32_t i) { total += value(i); });
    return reduce<int64_t, Sum>(total, count);
  }

  TL_DEVICE static void add(int32_t& total, int32_t value) { ptx::atomic_add(total, value); }
  TL_DEVICE static void raise(int32_t& largest, int32_t value) { ptx::atomic_max(largest, value); }

 protected:
  /// The planner's code runs once, from a cold cache, so it is kept short rather than unrolled.
  template <class Function>
  TL_DEVICE static void for_own(int32_t count, Function function) {
#pragma unroll 1
    for (int32_t i = ptx::thread_index(); i < count; i += ptx::block_threads()) function(i);
  }

  /// Turns `count` values into their running sums, each thread taking a run of them.
  TL_OUTLINED static void accumulate(int64_t* values, int32_t count) {
    const int32_t per_thread = ceil_div(count, ptx::block_threads());
    const int32_t first = ptx::thread_index() * per_thread;
    const Range own = Range{first, first + per_thread}.intersect({0, count});
    const int warp = ptx::thread_index() / kWarpSize;
    int64_t before = 0;
    if (warp * kWarpSize * per_thread < count) {
      int64_t total = 0;
#pragma unroll 1
      for (int32_t i = own.begin; i < own.end; ++i) total += values[i];
      before = -total;
#pragma unroll
      for (int distance = 1; distance < kWarpSize; distance *= 2) {
        const int64_t below = ptx::shuffle(total, greater(lane_index() - distance, 0));
        if (lane_index() >= distance) total += below;
      }
      before += total;
      if (lane_index() == kWarpSize - 1) of_warps()[warp] = total;
    }
    ptx::sync_block();
    for (int other = 0; other < warp && !own.empty(); ++other) before += of_warps()[other];
#pragma unroll 1
    for (int32_t i = own.begin; i < own.end; ++i) values[i] = before += values[i];
    ptx::sync_block();
  }

 private:
  struct Least {
    TL_DEVICE static int32_t of(int32_t a, int32_t b) { return lesser(a, b); }
  };

  struct Sum {
    TL_DEVICE static int64_t of(int64_t a, int64_t b) { return a + b; }
  };

  TL_DEVICE static int64_t* of_warps() { return static_cast<int64_t*>(ptx::dynamic_shared()); }

  /// Threads from `count` on hold a value that changes nothing.
  template <class T, class Rule>
  TL_OUTLINED static T reduce(T value, int32_t count) {
    const int warp = ptx::thread_index() / kWarpSize;
    const int warps = ceil_div(clamped(count, 1, ptx::block_threads()), kWarpSize);
    if (warp < warps) {
#pragma unroll
      for (int distance = 1; distance < kWarpSize; distance *= 2) {
        value = Rule::of(value, ptx::shuffle_xor(value, distance));
      }
      if (lane_index() == 0) of_warps()[warp] = value;
    }
    ptx::sync_block();
    value = static_cast<T>(of_warps()[0]);
    for (int other = 1; other < warps; ++other) {
      value = Rule::of(value, static_cast<T>(of_warps()[other]));
    }
    ptx::sync_block();
    return value;
  }
};

/// For the rows of a table, which are long and lie in global memory.
struct RowSteps : BlockSteps {
  static constexpr int kInFlight = 8;

  template <class Test>
  TL_DEVICE static int32_t find_first(int32_t count, Test test) {
    return BlockSteps::find_first<kInFlight>(count, test);
  }

  /// A load may not pass a store that could be to its address, so several are made before any.
  template <class T, class Value>
  TL_DEVICE static void fill(T* array, int32_t count, Value value) {
    const int threads = ptx::block_threads();
    for (int32_t base = ptx::thread_index(); base < count; base += kInFlight * threads) {
      T values[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) values[i] = value(lesser(base + i * threads, count - 1));
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (base + i * threads < count) array[base + i * threads] = values[i];
      }
    }
    ptx::sync_block();
  }
};

class BlockExecutor : public BlockSteps {
 public:
  struct Mark {
    uint32_t shared = kSharedBytes;
    size_t global = 0;
  };

  /// `scratch` must hold all that the stage allocates, since there may be no shared memory left.
  TL_DEVICE BlockExecutor(const plan::Kept& kept, uint32_t shared_bytes, std::byte* scratch,
                          size_t scratch_bytes)
      : kept_(kept),
        shared_bytes_(shared_bytes),
        scratch_(scratch),
        scratch_bytes_(scratch_bytes) {}

  TL_DEVICE Mark mark() const { return used_; }

  TL_DEVICE void rewind(Mark mark) {
    ptx::sync_block();  // a slow thread may still be reading what is about to be reused
    used_ = mark;
  }

  template <class T>
  TL_DEVICE T* allocate(int64_t count) {
    const size_t bytes = round_up(count * sizeof(T), kAlignment);
    std::byte* memory = scratch_ + used_.global;
    if (bytes <= shared_bytes_ - used_.shared) {
      memory = static_cast<std::byte*>(ptx::dynamic_shared()) + used_.shared;
      used_.shared += static_cast<uint32_t>(bytes);
    } else {
      used_.global += bytes;
    }
    if (used_.global > scratch_bytes_) ptx::trap();
    return reinterpret_cast<T*>(memory);
  }

  template <class T>
  TL_DEVICE T* keep(T* plan::Kept::*name, int64_t /*count*/) const {
    return kept_.*name;
  }

  template <class Value>
  TL_DEVICE const int64_t* scan(int32_t count, Value value) {
    auto* sums = allocate<int64_t>(int64_t{count} + 1);
    if (ptx::thread_index() == 0) sums[0] = 0;
    for_each(count, [&](int32_t i) { sums[i + 1] = value(i); });
    accumulate(sums + 1, count);
    return sums;
  }

  /// A merge sort, in which each key finds its place in the neighbouring run by bisection.
  template <class Key>
  TL_DEVICE void sort(Key* keys, int32_t count) {
    if (count < 2) return;
    const Mark before = mark();
    Key* from = keys;
    Key* to = allocate<Key>(count);
    for (int32_t run = 1; run < count || from != keys; run *= 2) {
      for_each(count, [&](int32_t i) {
        const Key key = from[i];
        const int32_t other = (i ^ run) & -run;
        const int32_t end = first_where({other, lesser(other + run, count)},
                                        [&](int32_t j) { return key < from[j]; });
        to[(i & ~run) + end - other] = key;
      });
      Key* const spare = from;
      from = to;
      to = spare;
    }
    used_ = before;
  }

 private:
  static constexpr size_t kAlignment = 16;

  const plan::Kept& kept_;
  uint32_t shared_bytes_;
  std::byte* scratch_;
  size_t scratch_bytes_;
  Mark used_;
};

}  // namespace trunkline::cuda
