// The 16-bit formats, as storage. Each back end converts them with its own instructions.
#pragma once

#include "core/portable.h"
#include "trunkline/view.h"

namespace trunkline {

struct Bf16 {
  uint16_t bits;
};

struct Fp16 {
  uint16_t bits;
};

/// Calls `visit` with a value of the element type of `dtype`, which must be a floating one.
#ifdef __CUDACC__
#pragma nv_exec_check_disable  // `visit` may be for the host alone, or for the device
#endif
template <class Visit>
TL_INLINE auto with_element(DType dtype, Visit visit) {
  if (dtype == DType::bfloat16) return visit(Bf16{});
  if (dtype == DType::float16) return visit(Fp16{});
  return visit(float{});
}

}  // namespace trunkline
