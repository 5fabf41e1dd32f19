#include "cuda/sm90/tensor_map.h"

#include "cuda/runtime.h"

namespace trunkline::cuda::sm90 {

bool describe_cache(CUtensorMap& map, const PagedArray& cache, const Shape& shape, int dim,
                    int box_columns, int box_tokens) {
  static const auto encode = TL_FROM_DRIVER(cuTensorMapEncodeTiled);
  constexpr int64_t kElementBytes = 2;
  const int64_t sizes[] = {dim, shape.page_size, shape.cache_heads(), shape.pages};
  const int64_t strides[] = {1, cache.token_stride, cache.head_stride, cache.page_stride};

  cuuint64_t extents[4] = {static_cast<cuuint64_t>(dim)};
  cuuint64_t stride_bytes[3];
  for (int axis = 1; axis < 4; ++axis) {
    // An axis of size 1 is never stepped along, but its stride must still look valid.
    const int64_t stride = sizes[axis] == 1 ? dim : strides[axis];
    if (stride <= 0) return false;
    extents[axis] = sizes[axis];
    stride_bytes[axis - 1] = stride * kElementBytes;
  }
  const cuuint32_t box[] = {static_cast<cuuint32_t>(box_columns),
                            static_cast<cuuint32_t>(box_tokens), 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  return encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, cache.data, extents, stride_bytes, box,
                steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

}  // namespace trunkline::cuda::sm90
