// Warp-wide tensor core instructions. All 32 lanes take part.
#pragma once

#include <type_traits>

#include "core/element.h"
#include "cuda/ptx/thread.cuh"

namespace trunkline::ptx {

/// ldmatrix: four 8x8 matrices of 16-bit values. Lane 8m + r points to row r of matrix m.
TL_DEVICE void load_matrices(uint32_t (&matrices)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(shared_address(row))
               : "memory");
}

TL_DEVICE void load_matrices_transposed(uint32_t (&matrices)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(shared_address(row))
               : "memory");
}

#define TL_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

/// D (16x8, 4 registers) += A (16x16, 4 registers) B (16x8, 2 registers).
template <class T>
TL_DEVICE void mma(float* d, const uint32_t* a, const uint32_t* b) {
  if constexpr (std::is_same_v<T, Bf16>) {
    TL_MMA("bf16");
  } else {
    TL_MMA("f16");
  }
}

#undef TL_MMA

}  // namespace trunkline::ptx
