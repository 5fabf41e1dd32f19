// wgmma's 64-bit description of a matrix in shared memory.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "device/shared_memory.h"

namespace trunkline::cuda_model {

class Descriptor {
 public:
  Descriptor(uint64_t bits, Major major)
      : start_(bytes_in(bits, 0)),
        leading_(bytes_in(bits, 16)),
        stride_(bytes_in(bits, 32)),
        major_(major) {
    constexpr uint64_t kOffsetFields = 0x3FFF'3FFF'3FFF;
    constexpr uint64_t kSwizzle128 = 1ULL << 62;
    if ((bits & ~kOffsetFields) != kSwizzle128) {
      fault("wgmma descriptor 0x", std::hex, bits,
            ": the model has only the 128-byte swizzle, with no base offset or reserved bit set");
    }
    if (start_ % (8 * kRowBytes) >= kRowBytes) {
      fault("wgmma descriptor 0x", std::hex, bits, " starts within the swizzle's eight rows");
    }
  }

  /// The shared address of the element at `mn` (a row of A, a column of B) and `k`. Elements
  /// are 16 bits wide here, so FP8 values count in pairs.
  uint32_t address(int mn, int k) const {
    return swizzled(start_ + (major_ == Major::k ? offset(mn, k) : offset(k, mn)));
  }

 private:
  static constexpr uint32_t kRowBytes = 128;

  static uint32_t bytes_in(uint64_t bits, int first_bit) {
    return (bits >> first_bit & 0x3FFF) << 4;
  }

  // `along` is the contiguous axis. K has only 16 elements, so K-major never uses `leading_`.
  uint32_t offset(uint32_t across, uint32_t along) const {
    return across / 8 * stride_ + across % 8 * kRowBytes + along / 64 * leading_ + along % 64 * 2;
  }

  uint32_t start_;
  uint32_t leading_;
  uint32_t stride_;
  Major major_;
};

}  // namespace trunkline::cuda_model
