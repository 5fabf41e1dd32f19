#include "cuda/elements.cuh"
#include "cuda/kernels.h"

namespace trunkline::cuda {
namespace {

TL_DEVICE float read(const void* array, DType dtype, int64_t i) {
  return with_any_element(dtype, [&](auto element) {
    const auto value = static_cast<const decltype(element)*>(array)[i];
    if constexpr (std::is_same_v<decltype(element), Fp16>) {
      return ptx::widen(value);
    } else {
      return to_float(value);
    }
  });
}

TL_DEVICE void write(const VectorCopy& copy, int i, float value) {
  if (copy.scale != 1) value /= copy.scale;
  with_any_element(copy.to_dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (std::is_same_v<T, Fp8>) {
      element.bits = static_cast<std::uint8_t>(fp8_bits<uint32_t>(value));
    } else {
      element = Packet<T, 2>::round({value, 0}).elements[0];
    }
    static_cast<T*>(copy.to)[i] = element;
  });
}

TL_DEVICE void turn(const VectorCopy& copy, const Rotation& rotation) {
  for (int pair = lane_index(); pair < copy.pairs; pair += kWarpSize) {
    const auto from_table = [&](const TokenArray& table) {
      if (!rotation.has(copy.position)) return kNan;
      return read(table.data, rotation.dtype, table.offset(copy.position, 0) + pair);
    };
    float x = read(copy.from, copy.from_dtype, rotation.first_of(pair));
    float y = read(copy.from, copy.from_dtype, rotation.second_of(pair));
    Rotation::turn(x, y, from_table(rotation.cos), from_table(rotation.sin));
    write(copy, rotation.first_of(pair), x);
    write(copy, rotation.second_of(pair), y);
  }
}

/// The columns from `first`, as they are.
TL_DEVICE void move_bytes(const VectorCopy& copy, int first) {
  using Bytes = Packet<std::uint8_t, 8>;
  const int size = size_of(copy.to_dtype);
  const int64_t end = int64_t{copy.dim} * size;
  for (int64_t i = first * size + lane_index() * 8; i < end; i += kWarpSize * 8) {
    const auto count = static_cast<int>(lesser<int64_t>(end - i, 8));
    Bytes::load(static_cast<const std::uint8_t*>(copy.from) + i, count)
        .store(static_cast<std::uint8_t*>(copy.to) + i, count);
  }
}

__global__ void __launch_bounds__(WarpPerVector::kThreads, 4)
    append(const __grid_constant__ AppendProblem problem) {
  const int64_t row = WarpPerVector::index() / problem.heads();
  if (row >= problem.rows) return;
  problem.for_each_copy(row, WarpPerVector::index() % problem.heads(), [&](const VectorCopy& copy) {
    turn(copy, problem.rotation);
    if (copy.keeps_bits()) return move_bytes(copy, 2 * copy.pairs);
    for (int i = 2 * copy.pairs + lane_index(); i < copy.dim; i += kWarpSize) {
      write(copy, i, read(copy.from, copy.from_dtype, i));
    }
  });
}

}  // namespace

void launch_append(const AppendProblem& problem, cudaStream_t stream) {
  launch(append, {WarpPerVector::blocks(problem.rows * problem.heads()), WarpPerVector::kThreads},
         stream, problem);
}

}  // namespace trunkline::cuda
