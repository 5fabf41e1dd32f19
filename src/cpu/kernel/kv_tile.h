// Finds the K and V of an item's tokens in their pages.
#pragma once

#include "cpu/kernel/prefetch.h"
#include "cpu/kernels.h"

namespace trunkline::cpu::TL_ISA {

/// Walks a run of items, up to kTokens tokens at a time.
template <class T, int kTokens>
class KvTile {
 public:
  Range tokens;
  /// The position of entry 0. With chunks it may lie before `tokens`, so that a token's place among
  /// the operands of an instruction does not depend on where its item begins.
  int32_t origin = 0;
  /// Each token's K and V, under the item's first head. Up to a multiple of kTileAlignment, entries
  /// outside `tokens` repeat the nearest, so that a loop can overrun into memory that is safe to
  /// read.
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
    for (; i % plan::kTileAlignment != 0; ++i) {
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

}  // namespace trunkline::cpu::TL_ISA
