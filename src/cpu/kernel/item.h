// What both loops do around their arithmetic: find an item's q, K and V, and store its results.
#pragma once

#include "cpu/kernel/arithmetic.h"
#include "cpu/kernels.h"

namespace trunkline::cpu::TL_ISA {

constexpr int kCacheLine = 64;

/// Hands out arrays from a thread's scratch memory. Without memory, it only adds up their sizes.
class Scratch {
 public:
  explicit Scratch(void* memory = nullptr) : memory_(static_cast<std::byte*>(memory)) {}

  template <class T>
  T* take(int count) {
    const size_t offset = used_;
    used_ += round_up(count * sizeof(T), kCacheLine);
    return memory_ == nullptr ? nullptr : reinterpret_cast<T*>(memory_ + offset);
  }

  size_t used() const { return used_; }

 private:
  std::byte* memory_;
  size_t used_ = 0;
};

/// Scales a row's vector into the output, and writes its LSE if that is wanted.
TL_INLINE void write_result(const Result& result, int64_t token, int64_t head, int first_dim,
                            const float* vector, int dims, float normalizer, float lse) {
  with_element(result.dtype, [&]<class T>(T) {
    transform(vector, result.out.at<T>(token, head) + first_dim, dims,
              [&](Floats x, Floats) { return normalizer == 0 ? Floats{} : x * normalizer; });
  });
  if (result.lse.data != nullptr) *result.lse.at<float>(token, head) = lse;
}

/// Up to kTokens consecutive tokens: their K and V under the item's first head. Entries past the
/// last token repeat it, so that a loop can overrun into memory that is safe to read.
template <class T, int kTokens>
struct KvTile {
  Range tokens;
  const T* k[kTokens];
  const T* v[kTokens];

  void find(const Job& job, const WorkItem& item, int32_t begin) {
    tokens = {begin, lesser(begin + kTokens, item.tokens.end)};
    if (tokens.empty()) return;
    const Problem& problem = job.problem;
    const int32_t page_size = problem.shape.page_size;
    const int32_t* page = job.work.pages + (item.table + begin / page_size);
    int i = 0;
    for (int32_t offset = begin % page_size; i < tokens.size(); offset = 0, ++page) {
      const int run = lesser(page_size - offset, tokens.size() - i);
      const T* first_k = problem.k.at<const T>(*page, offset, item.heads.begin);
      const T* first_v = problem.v.at<const T>(*page, offset, item.heads.begin);
      for (int j = 0; j < run; ++j, ++i) {
        k[i] = first_k + j * problem.k.token_stride;
        v[i] = first_v + j * problem.v.token_stride;
      }
    }
    for (; i < kTokens; ++i) {
      k[i] = k[i - 1];
      v[i] = v[i - 1];
    }
  }
};

/// Asks for rows of the cache ahead of their use, a few at a time between pieces of arithmetic.
/// The hardware cannot do it for us: it knows neither the next page nor the stride between heads.
template <int kCapacity>
class Prefetcher {
 public:
  /// Queues `heads` heads of each token, in the order of their addresses.
  template <class T>
  void aim(const T* const* tokens, int count, const PagedArray& cache, Range heads, int dim) {
    const bool heads_inner = __builtin_llabs(cache.head_stride) < __builtin_llabs(cache.token_stride);
    const int token_step = heads_inner ? heads.size() : 1;
    const int head_step = heads_inner ? 1 : count;
    for (int head = 0; head < heads.size(); ++head) {
      for (int token = 0; token < count; ++token) {
        rows_[token * token_step + head * head_step] =
            tokens[token] + (heads.begin + head) * cache.head_stride;
      }
    }
    next_ = 0;
    count_ = count * heads.size();
    row_bytes_ = dim * static_cast<int>(sizeof(T));
  }

  TL_INLINE void fetch(int rows) {
    const int end = lesser(next_ + rows, count_);
    for (int row = next_; row < end; ++row) {
      const auto address = reinterpret_cast<uintptr_t>(rows_[row]);
      for (uintptr_t line = address & -uintptr_t{kCacheLine}; line < address + row_bytes_;
           line += kCacheLine) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr): the line may start before the array
        __builtin_prefetch(reinterpret_cast<const void*>(line), 0, TL_LOCALITY);
      }
    }
    next_ = end;
  }

 private:
  const void* rows_[kCapacity];
  int next_ = 0;
  int count_ = 0;
  int row_bytes_ = 0;
};

/// An item's query rows, numbered from 0, under its heads, numbered likewise.
template <class Math>
class ItemRows {
 public:
  ItemRows(const Job& job, const WorkItem& item)
      : job_(job), item_(item), group_(job.problem.shape.group()) {}

  int count() const { return item_.rows.size(); }

  /// Rows that only pad a vector see nothing.
  Range visible(int row) const {
    return row < count() ? token_of(row).visible.intersect(item_.tokens) : Range{};
  }

  /// A tile within this range needs no `LaneMask`.
  Range unmasked() const {
    if (job_.problem.prescale != 1) return {};
    Range common = item_.tokens;
    for (int i = item_.rows.begin / group_; i <= (item_.rows.end - 1) / group_; ++i) {
      common = common.intersect(job_.work.rows[i].visible);
    }
    return common;
  }

  /// Writes a row of q as operands, `stride` vectors from one chunk to the next.
  void load_query(int row, int head, Floats* to, int stride) const {
    const Problem& problem = job_.problem;
    using T = typename Math::Element;
    if (row >= count()) {
      for (int chunk = 0; chunk < count_chunks(problem.shape.qk_dim); ++chunk) {
        for (int i = 0; i < kKeyVectors<Math>; ++i) to[chunk * stride + i] = Floats{};
      }
    } else if (problem.shape.q_dtype == problem.shape.kv_dtype) {
      const T* q = problem.q.at<const T>(token_of(row).token, q_head(row, head));
      for_each_chunk(problem.shape.qk_dim, [&](int chunk, auto dims) {
        Math::load_key(q + chunk * kChunkDims, dims, to + chunk * stride);
      });
    } else if constexpr (Math::kPack == 1) {
      const auto* q = problem.q.at<const float>(token_of(row).token, q_head(row, head));
      for_each_chunk(problem.shape.qk_dim, [&](int chunk, auto dims) {
        Widened<float>::load_key(q + chunk * kChunkDims, dims, to + chunk * stride);
        LaneOrder<Math>::apply(to + chunk * stride);
      });
    }
  }

  /// Stores a row's state, or its output if it has no other state. Reorders `o` in place.
  void finish(int row, int head, Softmax softmax, Floats* o) const {
    const Shape& shape = job_.problem.shape;
    for (int chunk = 0; chunk < count_chunks(shape.v_dim); ++chunk) {
      LaneOrder<Math>::undo(o + 2 * chunk);
    }
    const auto* vector = reinterpret_cast<const float*>(o);
    const Row& token = token_of(row);
    const int output_head = q_head(row, head);
    if (token.is_direct()) {
      write_result(job_.problem.result, token.token, output_head, 0, vector, shape.v_dim,
                   softmax.normalizer(), softmax.lse(job_.problem.unit));
      return;
    }
    const int64_t state = Workspace::index(shape, token, item_.state, output_head);
    job_.workspace.store(shape, state, item_.spare_states, softmax);
    std::memcpy(job_.workspace.vector(shape, state), vector, shape.v_dim * sizeof(float));
  }

 private:
  const Row& token_of(int row) const { return job_.work.rows[(item_.rows.begin + row) / group_]; }

  int q_head(int row, int head) const {
    return (item_.heads.begin + head) * group_ + (item_.rows.begin + row) % group_;
  }

  const Job& job_;
  const WorkItem& item_;
  int group_;
};

}  // namespace trunkline::cpu::TL_ISA
