// Loops that do nothing but read, or nothing but multiply: the floor that benchmarks compare with.
#pragma once

#include "cpu/kernel/arithmetic.h"

namespace trunkline::cpu::TL_ISA {

/// Several streams keep more lines in flight than one; the best number depends on the CPU.
inline float read_memory(const void* memory, size_t bytes, int streams) {
  constexpr size_t kStep = 256;
  const size_t length = bytes / streams / kStep * kStep;
  Words seen = {};
  for (size_t offset = 0; offset < length; offset += kStep) {
    for (int stream = 0; stream < streams; ++stream) {
      const std::byte* from = static_cast<const std::byte*>(memory) + stream * length + offset;
      Words step = {};
      TL_UNROLL for (size_t i = 0; i < kStep; i += sizeof(Words)) step |= load<Words>(from + i);
      seen |= step;
    }
  }
  return max_across<kLanes>(as<Floats>(seen))[0];
}

inline float multiply(DType dtype, int64_t* flops) {
  return with_arithmetic(dtype, dtype, [&]<class Math>(Math) {
    constexpr int kRows = 6;
    constexpr int kVectors = kRegisters / 8;
    constexpr int kSteps = 64;
    constexpr int kRepeats = 8192;
    // Varied operands, since a CPU's clock depends on how many bits flip.
    float a[kSteps][kRows];
    Floats b[kSteps][kVectors];
    Words noise = as<Words>(lane_numbers());
    const auto draw = [&] {
      noise = noise * 1664525 + 1013904223;
      return as<Floats>((noise & 0x807F807F) | 0x3F003F00);
    };
    for (int step = 0; step < kSteps; ++step) {
      for (float& value : a[step]) value = draw()[0];
      for (Floats& vector : b[step]) vector = draw();
    }
    Floats c[kRows][kVectors] = {};
    for (int repeat = 0; repeat < kRepeats; ++repeat) {
      multiply_add<Math, 2>(
          c, kSteps, [&](int row, int step) TL_LAMBDA { return a[step][row]; },
          [&](int step, Floats* to)
              TL_LAMBDA { TL_UNROLL for (int i = 0; i < kVectors; ++i) to[i] = b[step][i]; },
          [](int) {});
    }
    *flops = int64_t{2} * kRepeats * kSteps * kRows * kVectors * kLanes * Math::kPack;
    Floats total = {};
    TL_UNROLL for (int i = 0; i < kRows * kVectors; ++i) total += c[i / kVectors][i % kVectors];
    return sum_across<kLanes>(total)[0];
  });
}

}  // namespace trunkline::cpu::TL_ISA
