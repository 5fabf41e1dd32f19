// What both caches ask of their format. They refuse at once what attention would refuse later.
#pragma once

#include "core/problem.h"
#include "core/require.h"
#include "cuda/backend.h"

namespace trunkline::cache {

inline void check_elements(int64_t kv_heads, DType dtype, Device device) {
  require<TypeError>(
      dtype == DType::float16 || dtype == DType::bfloat16 || dtype == DType::float8_e4m3 ||
          (dtype == DType::float32 && device.is_cpu()),
      "dtype is ", dtype, ". Give float16, bfloat16, float8_e4m3 or, on the CPU, float32.");
  require(kv_heads > 0 && kv_heads <= kMaxHeads, "kv_heads is ", kv_heads, ". Give 1 to ",
          kMaxHeads, ".");
}

inline void check_dim(const char* name, int64_t dim, int most, DType dtype, Device device) {
  const bool is_fp8_on_gpu = dtype == DType::float8_e4m3 && !device.is_cpu();
  const int multiple = is_fp8_on_gpu ? 2 * kDimMultiple : kDimMultiple;
  require(dim > 0 && dim <= most && dim % multiple == 0, name, " is ", dim, ", but for ", dtype,
          " on ", device, " it must be a multiple of ", multiple, " up to ", most, ".",
          dim > 0 && dim < most ? " Pad K, V and q with zeros." : "");
}

inline void check_kept_length(int64_t length, int64_t present) {
  require(length >= 0 && length <= present, "length is ", length, ", but the sequence holds ",
          present, " tokens. Give 0 to ", present, ".");
}

inline void refuse_capture(Device device, Stream stream) {
  require(device.is_cpu() || !cuda::is_capturing(device.index, stream),
          "the stream is capturing a CUDA graph, whose replays would not advance the cache. Call "
          "it outside the capture, and capture only a plan's calls.");
}

}  // namespace trunkline::cache
