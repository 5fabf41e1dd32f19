// What both loops do around their arithmetic: find an item's q, K and V, and store its results.
#pragma once

#include "cpu/kernel/panel.h"
#include "cpu/kernel/prefetch.h"
#include "cpu/kernel/scoring.h"
#include "cpu/kernel/scratch.h"
#include "cpu/kernels.h"

namespace trunkline::cpu::TL_ISA {

TL_INLINE void write_result(const Result& result, int64_t token, int64_t head, int first_dim,
                            const float* vector, int dims, const Finished& finished) {
  with_element(result.dtype, [&, factor = finished.factor]<class T>(T) TL_LAMBDA {
    const Ints is_wanted = splat(factor) != 0;
    transform(vector, result.out.at<T>(token, head) + first_dim, dims,
              [=](Floats x, Floats) { return as<Floats>(as<Ints>(x * factor) & is_wanted); });
  });
  if (result.lse.data != nullptr) *result.lse.at<float>(token, head) = finished.lse();
}

/// Calls `visit(is_of_values, dim, first_band)` on each part of a score: qv.v for a latent, and
/// q.k. In q's operands they lie one after the other, each in whole bands.
template <class Visit>
TL_INLINE void for_each_segment(const Shape& shape, Visit visit) {
  int first_band = 0;
  TL_NO_UNROLL for (int segment = shape.latent ? 0 : 1; segment < 2; ++segment) {
    const int dim = segment == 0 ? shape.v_dim : shape.k_dim();
    visit(segment == 0, dim, first_band);
    first_band += count_bands(dim);
  }
}

TL_INLINE int count_key_bands(const Shape& shape) {
  return count_bands(shape.k_dim()) + (shape.latent ? count_bands(shape.v_dim) : 0);
}

/// Walks a run of items, up to kTokens tokens at a time.
template <class T, int kTokens>
class KvTile {
 public:
  Range tokens;
  /// The position of entry 0. With chunks it may lie before `tokens`, so that a token's place among
  /// the operands of an instruction does not depend on where its item begins.
  int32_t origin = 0;
  /// Each token's K and V, under the item's first head. Entries outside `tokens` repeat the
  /// nearest, so that a loop can overrun into memory that is safe to read.
  const T* k[kTokens];
  const T* v[kTokens];

  KvTile(const Job& job, const WorkItem* first, const WorkItem* end)
      : job_(job), item_(first), end_(end) {
    start_at(first->tokens.begin);
    find_rows();
  }

  bool exists() const { return item_ < end_; }
  bool belongs_to(const WorkItem* item) const { return item_ == item; }
  int heads() const { return item_->heads.size(); }

  /// Lists the memory of some of its tokens, counted from the first, under its first `heads` heads.
  template <class List>
  void list_rows(List& list, Range some, int heads) const {
    const Problem& problem = job_.problem;
    const Shape& shape = problem.shape;
    const int first = tokens.begin - origin + some.begin;
    const bool is_one_row = shape.latent && (shape.k_dim() == 0 || k[0] == v[0] + shape.v_dim);
    if (!is_one_row) list.add(k + first, some.size(), problem.k, heads, shape.k_dim());
    list.add(v + first, some.size(), problem.v, heads, is_one_row ? shape.qk_dim : shape.v_dim);
  }

  void advance(int tiles = 1) {
    for (int i = 0; i < tiles && exists(); ++i) {
      if (tokens.end < item_->tokens.end) {
        start_at(tokens.end);
      } else if (++item_ < end_) {
        start_at(item_->tokens.begin);
      }
    }
    if (tiles > 0 && exists()) find_rows();
  }

 private:
  void start_at(int32_t begin) {
    const Range rest = first_part({begin, item_->tokens.end}, item_->chunking);
    int32_t end = begin + kTokens;
    origin = begin;
    if (item_->chunking != Chunking::none) {
      end -= (begin - chunk_at(begin).tokens.begin) % kTokens;
      origin &= -plan::kTileAlignment;
    }
    tokens = {begin, lesser(end, rest.end)};
  }

  void find_rows() {
    const PagedArray k_cache = job_.problem.k;
    const PagedArray v_cache = job_.problem.v;
    const int32_t page_size = job_.problem.shape.page_size;
    const int32_t repeats = job_.problem.shape.repeats;
    const int32_t head = repeats == 1 ? item_->heads.begin : item_->heads.begin / repeats;
    const int32_t place = tokens.begin + item_->shift;
    const int32_t* page = job_.work.pages + (item_->table + place / page_size);
    const int first = tokens.begin - origin;
    const int count = tokens.end - origin;
    int i = first;
    for (int32_t offset = place % page_size; i < count; offset = 0, ++page) {
      const int run = lesser(page_size - offset, count - i);
      const T* first_k = k_cache.at<const T>(*page, offset, head);
      const T* first_v = v_cache.at<const T>(*page, offset, head);
      for (int j = 0; j < run; ++j, ++i) {
        k[i] = first_k + j * k_cache.token_stride;
        v[i] = first_v + j * v_cache.token_stride;
      }
    }
    for (; i < kTokens; ++i) {
      k[i] = k[count - 1];
      v[i] = v[count - 1];
    }
    for (i = 0; i < first; ++i) {
      k[i] = k[first];
      v[i] = v[first];
    }
  }

  const Job& job_;
  const WorkItem* item_;
  const WorkItem* end_;
};

/// One of an item's rows, or one that only pads a vector, which has no `token` and sees nothing.
struct QueryRow {
  const Row* token = nullptr;
  int first_q_head = 0;  ///< under the item's first KV head
  Range visible{};
};

/// An item's query rows, numbered from 0, under its heads, numbered likewise.
template <class Math>
class ItemRows {
 public:
  ItemRows(const Job& job, const WorkItem& item)
      : job_(job), item_(item), group_(job.problem.shape.group()) {}

  int count() const { return item_.rows.size(); }

  QueryRow locate(int row) const {
    if (row >= count()) return {};
    const int32_t packed = item_.rows.begin + row;
    const Row& token = job_.work.rows[packed / group_];
    return {&token, item_.heads.begin * group_ + packed % group_,
            token.visible.intersect(item_.tokens)};
  }

  struct Sight {
    Range of_all;  ///< a tile within this needs no `LaneMask`
    Range of_any;
  };

  /// Of the rows in `some`.
  Sight sight(Range some) const {
    Sight sight{item_.tokens, {INT32_MAX, 0}};
    const int32_t last = (lesser(item_.rows.begin + some.end, item_.rows.end) - 1) / group_;
    for (int32_t i = (item_.rows.begin + some.begin) / group_; i <= last; ++i) {
      const Range visible = job_.work.rows[i].visible;
      sight.of_all = sight.of_all.intersect(visible);
      if (visible.empty()) continue;
      sight.of_any = {lesser(sight.of_any.begin, visible.begin),
                      greater(sight.of_any.end, visible.end)};
    }
    return sight;
  }

  void set_scoring(LaneScoring& lanes, int lane, const QueryRow& row, int head) const {
    lanes.set(lane, job_.problem.scoring, row.token, q_head(row, head));
  }

  TL_INLINE void fetch_query(int row) const {
    const Problem& problem = job_.problem;
    for_each_segment(problem.shape, [&](bool is_of_values, int dim, int) TL_LAMBDA {
      fetch_row<false>(is_of_values ? problem.qv : problem.q, problem.shape.q_dtype, dim,
                       locate(row));
    });
  }

  TL_INLINE void fetch_output(int row) const {
    const Problem& problem = job_.problem;
    const QueryRow query = locate(row);
    if (query.token == nullptr || !query.token->is_direct()) return;
    fetch_row<true>(problem.result.out, problem.result.dtype, problem.shape.v_dim, query);
  }

  /// Writes a row of q as operands, `stride` vectors from one band to the next.
  void load_query(const QueryRow& row, int head, Floats* to, int stride) const {
    const Problem& problem = job_.problem;
    for_each_segment(problem.shape, [&](bool is_of_values, int dim, int first_band) {
      load_segment(row, head, is_of_values ? problem.qv : problem.q, dim, to + first_band * stride,
                   stride);
    });
  }

  /// Stores a row's state for `part` of the item, or its output if it has no other state. `o` is
  /// laid out like `to` above.
  void finish(const QueryRow& row, int head, Range part, Softmax softmax, const Floats* o,
              int stride) const {
    if (item_.chunking != Chunking::none && row.visible.intersect(part).empty()) return;
    const Shape& shape = job_.problem.shape;
    Floats vector[kMaxVDim / kLanes];
    gather_row<Math>(o, stride, count_bands(shape.v_dim), Math::kGain, vector);
    const auto* values = reinterpret_cast<const float*>(vector);
    if (row.token->is_direct()) {
      write_result(
          job_.problem.result, row.token->token, q_head(row, head), 0, values, shape.v_dim,
          job_.problem.ending.finish(softmax, job_.problem.scoring, *row.token, q_head(row, head)));
      return;
    }
    const int64_t state = Workspace::index(
        shape, *row.token, item_.state_of(*row.token, part.begin), q_head(row, head));
    float* stored = job_.workspace.vector(shape, state);
    if (!is_folded_in(part, row.visible, item_.chunking)) {
      job_.workspace.store(state, item_.spare_states, softmax);
      transform(values, stored, shape.v_dim, [](Floats x, Floats) { return x; });
    } else if (!softmax.empty()) {
      const Blend blend = job_.workspace.softmaxes[state].add(softmax, job_.problem.scoring.unit);
      transform(values, stored, shape.v_dim, [&](Floats x, Floats sum) { return blend(sum, x); });
    }
  }

 private:
  template <bool kToWrite>
  TL_INLINE void fetch_row(const TokenArray& array, DType dtype, int dim,
                           const QueryRow& row) const {
    if (row.token == nullptr) return;
    TL_ISA::fetch_row<kToWrite>(array, row.token->token, row.first_q_head, dim, size_of(dtype));
  }

  void load_segment(const QueryRow& row, int head, const TokenArray& from, int dim, Floats* to,
                    int stride) const {
    using T = typename Math::Element;
    const Shape& shape = job_.problem.shape;
    if (row.token == nullptr) {
      for (int band = 0; band < count_bands(dim); ++band) {
        for (int i = 0; i < kKeyVectors<Math>; ++i) to[band * stride + i] = Floats{};
      }
    } else if (shape.q_dtype == shape.kv_dtype && Math::kGain == 1) {
      const T* q = from.at<const T>(row.token->token, q_head(row, head));
      for_each_band(dim, [&](int band, auto dims) {
        Math::load_key(q + band * kBandDims, dims, to + band * stride);
      });
    } else if constexpr (Math::kPack == 1) {
      float q[kMaxQkDim];
      const int64_t offset = from.offset(row.token->token, q_head(row, head));
      to_floats(static_cast<const std::byte*>(from.data) + offset * size_of(shape.q_dtype),
                shape.q_dtype, q, dim);
      for_each_band(dim, [&](int band, auto dims) {
        Widened<float>::load_key(q + band * kBandDims, dims, to + band * stride);
        for (int i = 0; i < 2; ++i) to[band * stride + i] *= Math::kGain;
        LaneOrder<Math>::apply(to + band * stride);
      });
    }
  }

  int q_head(const QueryRow& row, int head) const { return row.first_q_head + head * group_; }

  const Job& job_;
  const WorkItem& item_;
  int group_;
};

}  // namespace trunkline::cpu::TL_ISA
