// The two products of attention on mma.sync, for a warp's 16 rows and kTokens rows of a tile.
#pragma once

#include "cuda/pipeline/tile.cuh"
#include "cuda/ptx/mma.cuh"

namespace trunkline::cuda {

constexpr int kMmaStep = 16;  // each load is of 16 rows by 16 columns

template <class T, int kTokens>
struct MmaProducts {
  /// Where a lane points ldmatrix, for the rows from `first` of Q or V.
  TL_DEVICE static uint32_t rows_place(uint32_t first, uint32_t lane) {
    return block_place(first + lane % 16, lane / 16);
  }

  /// Likewise for K.
  TL_DEVICE static uint32_t keys_place(uint32_t first, uint32_t lane) {
    return block_place(first + lane / 16 * 8 + lane % 8, lane / 8 % 2);
  }

  /// S += Q K^T, over the 16 columns from `column`.
  template <class KeyTile>
  TL_DEVICE static void add_scores(float (&s)[kTokens / 2], const uint32_t (&q)[4],
                                   const KeyTile& keys, uint32_t place, int column) {
#pragma unroll
    for (int token = 0; token < kTokens; token += kMmaStep) {
      uint32_t k[4];
      ptx::load_matrices(k, keys.in_block(place, token, column));
      ptx::mma<T>(s + token / 2, q, k);
      ptx::mma<T>(s + token / 2 + 4, q, k + 2);
    }
  }

  /// Likewise over all columns, for Q in a tile.
  template <int kQueryRows, int kDim, class KeyTile>
  TL_DEVICE static void add_scores(float (&s)[kTokens / 2], const Tile<kQueryRows, kDim>& queries,
                                   uint32_t q_place, const KeyTile& keys, uint32_t k_place) {
#pragma unroll
    for (int dim = 0; dim < kDim; dim += kMmaStep) {
      uint32_t q[4];
      ptx::load_matrices(q, queries.in_block(q_place, 0, dim));
      add_scores(s, q, keys, k_place, dim);
    }
  }

  /// O += P V
  template <int kCount, class ValueTile>
  TL_DEVICE static void add_values(float (&o)[kCount], const uint32_t (&p)[kTokens / 4],
                                   const ValueTile& values, uint32_t place) {
#pragma unroll
    for (int token = 0; token < kTokens; token += kMmaStep) {
#pragma unroll
      for (int column = 0; column < 2 * kCount; column += kMmaStep) {
        uint32_t v[4];
        ptx::load_matrices_transposed(v, values.in_block(place, token, column));
        ptx::mma<T>(o + column / 2, p + token / 4, v);
        ptx::mma<T>(o + column / 2 + 4, p + token / 4, v + 2);
      }
    }
  }
};

}  // namespace trunkline::cuda
