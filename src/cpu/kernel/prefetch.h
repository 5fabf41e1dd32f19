// Asks for the cache's lines ahead of their use. The hardware cannot: it knows neither the next
// page nor the stride between heads.
//
// The requests must trickle out between multiplications. A CPU drops those that find its miss
// queue full, and in bursts of 32 lines a Zen 5 keeps only half of its bandwidth.
#pragma once

#include "core/problem.h"
#include "cpu/kernel/vector.h"

namespace trunkline::cpu::TL_ISA {

constexpr int kCacheLine = 64;
constexpr uintptr_t kMemoryPage = 4096;

enum class CacheLevel { l2 = 2, l1 = 3 };  // as __builtin_prefetch numbers them

/// Takes a number, since the address may lie outside any array.
template <CacheLevel kLevel, bool kToWrite = false>
TL_INLINE void prefetch(uintptr_t address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(address), kToWrite, static_cast<int>(kLevel));
}

TL_INLINE bool has_heads_inside_tokens(const PagedArray& cache) {
  return __builtin_llabs(cache.head_stride) <= __builtin_llabs(cache.token_stride);
}

/// Walks a list of address ranges. It is small, so that a loop can keep a copy in registers.
class Prefetcher {
 public:
  struct Run {
    uintptr_t at;
    uintptr_t end;
  };

  Prefetcher() = default;

  /// Moves `step` bytes, at most a line, with each `fetch`. After `last` it stands still.
  TL_INLINE Prefetcher(const Run* first, const Run* last, uintptr_t step)
      : run_(*first), next_(first + 1), last_(last), step_(first == last ? 0 : step) {}

  bool is_done() const { return step_ == 0; }

  /// The rest of the walk, at a line for each `fetch`.
  Prefetcher hurried() const {
    Prefetcher rest = *this;
    if (!is_done()) rest.step_ = kCacheLine;
    return rest;
  }

  template <CacheLevel kLevel, int kTimes = 1>
  TL_INLINE void fetch() {
    TL_UNROLL for (int i = 0; i < kTimes; ++i) {
      // Asking twice for a line can crowd other requests out, so a step that stays on its line
      // asks for something at hand. That is cheaper than a branch with no steady rhythm.
      const bool is_new = run_.at % kCacheLine < step_;
      prefetch<kLevel>(is_new ? run_.at : reinterpret_cast<uintptr_t>(next_));
      run_.at += step_;
      if (__builtin_expect(run_.at >= run_.end, 0)) {
        if (next_ == last_) step_ = 0;
        run_ = *next_++;
      }
    }
  }

 private:
  Run run_;
  const Run* next_;
  const Run* last_;
  uintptr_t step_;
};

/// The memory of up to kRows rows of a cache, as ranges in the order of their addresses.
template <int kRows>
class PrefetchList {
 public:
  void clear() {
    count_ = 0;
    bytes_ = 0;
  }

  /// Adds `heads` heads of each of `count` tokens.
  template <class T>
  void add(const T* const* tokens, int count, const PagedArray& cache, int heads, int64_t dim) {
    // A run takes in all heads, or all tokens of a page, where those lie end to end.
    const bool joins_heads = heads == 1 || cache.head_stride == dim;
    const int64_t length = joins_heads ? heads * dim : dim;
    const bool joins_tokens = cache.token_stride == length;
    const bool heads_outer = !has_heads_inside_tokens(cache);
    Prefetcher::Run* run = runs_ + count_;
    uintptr_t bytes = bytes_;
    uintptr_t touched = 0;
    const auto add_run = [&](const T* row, int64_t elements) TL_LAMBDA {
      *run = {reinterpret_cast<uintptr_t>(row) / kCacheLine * kCacheLine,
              round_up(reinterpret_cast<uintptr_t>(row + elements), kCacheLine)};
      bytes += run->end - run->at;
      // Scattered rows each miss the TLB. Asked for together, their translations overlap.
      if ((run->at ^ touched) >= kMemoryPage) prefetch<CacheLevel::l2>(touched = run->at);
      ++run;
    };
    if (joins_heads && !joins_tokens) {
      for (int token = 0; token < count; ++token) add_run(tokens[token], length);
    } else {
      const int64_t token_stride = cache.token_stride;
      for (int first = 0, end = 1; first < count; first = end++) {
        if (heads_outer || joins_tokens) {
          // Mostly the rest lies in one page. A wrong guess costs only time.
          if (tokens[count - 1] - tokens[first] == (count - 1 - first) * token_stride) end = count;
          while (end < count && tokens[end] == tokens[end - 1] + token_stride) ++end;
        }
        const int joined = joins_tokens ? end - first : 1;
        for (int head = 0; head < (joins_heads ? 1 : heads); ++head) {
          for (int token = first; token < end; token += joined) {
            add_run(tokens[token] + head * cache.head_stride, joined * length);
          }
        }
      }
    }
    count_ = static_cast<int>(run - runs_);
    bytes_ = bytes;
  }

  /// A walk that is complete after `fetches` calls, if a line for each is enough.
  Prefetcher spread_over(int fetches) {
    runs_[count_] = {reinterpret_cast<uintptr_t>(this), UINTPTR_MAX};
    return {runs_, runs_ + count_, lesser<uintptr_t>(ceil_div(bytes_, fetches), kCacheLine)};
  }

 private:
  Prefetcher::Run runs_[kRows + 1];
  int count_ = 0;
  uintptr_t bytes_ = 0;
};

/// An array of tokens, as rows of bytes.
class RowArray {
 public:
  RowArray(const TokenArray& array, DType dtype, int dim)
      : array_(array), bytes_(int64_t{dim} * size_of(dtype)) {
    array_.token_stride *= size_of(dtype);
    array_.head_stride *= size_of(dtype);
    array_.sequence_gap *= size_of(dtype);
  }

  template <class T = void>
  TL_INLINE T* at(int64_t token, int64_t head) const {
    return reinterpret_cast<T*>(array_.at<std::byte>(token, head));
  }

  /// A prefill's rows lie in pieces too short for the hardware to foresee. The row need not exist.
  template <bool kToWrite = false>
  TL_INLINE void fetch(int64_t token, int64_t head) const {
    const uintptr_t first = reinterpret_cast<uintptr_t>(array_.data) + array_.offset(token, head);
    for (uintptr_t at = first / kCacheLine * kCacheLine; at < first + bytes_; at += kCacheLine) {
      prefetch<CacheLevel::l1, kToWrite>(at);
    }
  }

 private:
  TokenArray array_;
  int64_t bytes_;
};

}  // namespace trunkline::cpu::TL_ISA
