// Plain descriptions of memory that the caller owns.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <type_traits>

namespace trunkline {

enum class DType : std::uint8_t {
  float32,
  float16,
  bfloat16,
  int32,
  int64,
  float8_e4m3,  ///< without infinities, as PyTorch's float8_e4m3fn
  boolean,      ///< a byte, true unless 0
};

#ifdef __CUDACC__
__attribute__((host, device))
#endif
constexpr int
size_of(DType dtype) {
  if (dtype == DType::int64) return 8;
  if (dtype == DType::float8_e4m3 || dtype == DType::boolean) return 1;
  return dtype == DType::float16 || dtype == DType::bfloat16 ? 2 : 4;
}

struct Device {
  enum class Kind : std::uint8_t { cpu, cuda };
  Kind kind = Kind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::cuda, index}; }
  constexpr bool is_cpu() const { return kind == Kind::cpu; }
  friend constexpr bool operator==(Device, Device) = default;
};

/// A `cudaStream_t`. Null is the default stream; the CPU ignores it.
using Stream = void*;

/// An array of up to four dimensions. Strides count elements.
template <class Void>
struct BasicView {
  static constexpr int kMaxRank = 4;

  Void* data = nullptr;
  DType dtype = DType::float32;
  Device device;
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};

  /// A row-major array without gaps.
  static BasicView contiguous(Void* data, DType dtype, std::initializer_list<std::int64_t> shape,
                              Device device = {}) {
    if (shape.size() > kMaxRank) throw std::invalid_argument("a view has at most 4 dimensions");
    BasicView view{data, dtype, device, static_cast<int>(shape.size())};
    std::int64_t stride = 1;
    for (int axis = view.rank - 1; axis >= 0; --axis) {
      view.shape[axis] = shape.begin()[axis];
      view.strides[axis] = stride;
      stride *= view.shape[axis];
    }
    return view;
  }

  /// A mutable view converts to a read-only one, as a pointer does.
  template <class To, class = std::enable_if_t<std::is_const_v<To> && !std::is_const_v<Void>>>
  // NOLINTNEXTLINE(google-explicit-constructor)
  operator BasicView<To>() const {
    return {data, dtype, device, rank, shape, strides};
  }
};

using View = BasicView<const void>;
using MutableView = BasicView<void>;

}  // namespace trunkline
