// Warpgroup-wide asynchronous tensor core instructions (sm_90a). All 128 threads take part.
#pragma once

#include <type_traits>

#include "core/element.h"
#include "cuda/ptx/thread.cuh"

namespace trunkline::ptx {

/// Comes before a batch of wgmma whose registers were touched by other instructions.
TL_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

TL_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until at most the last `kPending` committed batches are still running.
template <int kPending>
TL_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving accesses to an accumulator across a fence or a wait.
template <int kCount>
TL_DEVICE void pin(float (&registers)[kCount]) {
  // nvcc does not unroll a range-for over 64 values, and then keeps them in local memory.
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

// clang-format off
#define TL_D8(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3]), \
                 "+f"(d[(i) + 4]), "+f"(d[(i) + 5]), "+f"(d[(i) + 6]), "+f"(d[(i) + 7])
#define TL_FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define TL_D32(i) TL_D8(i), TL_D8((i) + 8), TL_D8((i) + 16), TL_D8((i) + 24)
#define TL_FIRST_32 TL_FIRST_16 ", " \
                    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define TL_NEXT_32 "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
                   "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define TL_WGMMA(n, type) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type

#define TL_FROM_SHARED(type) \
  if constexpr (kN == 32) { \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %18, 0; " TL_WGMMA(32, type) \
                 " {" TL_FIRST_16 "}, %16, %17, p, 1, 1, 0, 0;}" \
                 : TL_D8(0), TL_D8(8) : "l"(a), "l"(b), "r"(int{accumulate})); \
  } else if constexpr (kN == 64) { \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %34, 0; " TL_WGMMA(64, type) \
                 " {" TL_FIRST_32 "}, %32, %33, p, 1, 1, 0, 0;}" \
                 : TL_D32(0) : "l"(a), "l"(b), "r"(int{accumulate})); \
  } else { \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %66, 0; " TL_WGMMA(128, type) \
                 " {" TL_FIRST_32 ", " TL_NEXT_32 "}, %64, %65, p, 1, 1, 0, 0;}" \
                 : TL_D32(0), TL_D32(32) : "l"(a), "l"(b), "r"(int{accumulate})); \
  }

#define TL_FROM_REGISTERS(type) \
  if constexpr (kN == 64) { \
    asm volatile(TL_WGMMA(64, type) \
                 " {" TL_FIRST_32 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;" \
                 : TL_D32(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)); \
  } else { \
    asm volatile(TL_WGMMA(128, type) \
                 " {" TL_FIRST_32 ", " TL_NEXT_32 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;" \
                 : TL_D32(0), TL_D32(32) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)); \
  }

#define TL_BY_ROWS(type) \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %21, 0; " TL_WGMMA(32, type) \
               " {" TL_FIRST_16 "}, {%16, %17, %18, %19}, %20, p, 1, 1, 0;}" \
               : TL_D8(0), TL_D8(8) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{accumulate}));

#define TL_ACROSS_ROWS(type) \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %34, 0; " TL_WGMMA(64, type) \
               " {" TL_FIRST_32 "}, %32, %33, p, 1, 1, 1, 1;}" \
               : TL_D32(0) : "l"(a), "l"(b), "r"(int{accumulate}));
// clang-format on

/// D (64 x kN, kN / 2 registers) = A (64x16) B (16 x kN), plus D if `accumulate`.
/// `a` and `b` are shared memory descriptors, both K-major.
template <class T, int kN>
TL_DEVICE void wgmma_from_shared(float* d, uint64_t a, uint64_t b, bool accumulate) {
  static_assert(kN == 32 || kN == 64 || kN == 128);
  if constexpr (std::is_same_v<T, Bf16>) {
    TL_FROM_SHARED("bf16")
  } else {
    TL_FROM_SHARED("f16")
  }
}

/// As `wgmma_from_shared` for 64 columns, but both descriptors are MN-major.
template <class T>
TL_DEVICE void wgmma_across_rows(float* d, uint64_t a, uint64_t b, bool accumulate) {
  if constexpr (std::is_same_v<T, Bf16>) {
    TL_ACROSS_ROWS("bf16")
  } else {
    TL_ACROSS_ROWS("f16")
  }
}

/// D (64 x kN) += A (64x16, 4 registers) B (16 x kN). `b` is an MN-major descriptor.
template <class T, int kN>
TL_DEVICE void wgmma_from_registers(float* d, const uint32_t* a, uint64_t b) {
  static_assert(kN == 64 || kN == 128);
  if constexpr (std::is_same_v<T, Bf16>) {
    TL_FROM_REGISTERS("bf16")
  } else {
    TL_FROM_REGISTERS("f16")
  }
}

/// As `wgmma_from_shared`, but with A in 4 registers.
template <class T, int kN>
TL_DEVICE void wgmma_from_registers_by_rows(float* d, const uint32_t* a, uint64_t b,
                                            bool accumulate) {
  static_assert(kN == 32);
  if constexpr (std::is_same_v<T, Bf16>) {
    TL_BY_ROWS("bf16")
  } else {
    TL_BY_ROWS("f16")
  }
}

/// D (64 x 128) = A (64x32, 4 registers) B (32 x 128), plus D if `accumulate`, on FP8. `b` is a
/// K-major descriptor. The sum keeps only about 14 bits, and drops the rest.
TL_DEVICE void wgmma_fp8(float* d, const uint32_t* a, uint64_t b, bool accumulate) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %69, 0; "
      "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3"
      " {" TL_FIRST_32 ", " TL_NEXT_32 "}, {%64, %65, %66, %67}, %68, p, 1, 1;}"
      : TL_D32(0), TL_D32(32)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{accumulate}));
}

#undef TL_ACROSS_ROWS
#undef TL_BY_ROWS
#undef TL_FROM_REGISTERS
#undef TL_FROM_SHARED
#undef TL_WGMMA
#undef TL_NEXT_32
#undef TL_FIRST_32
#undef TL_FIRST_16
#undef TL_D32
#undef TL_D8

}  // namespace trunkline::ptx
