#include "cuda/sm90/tensor_map.h"

#include "cuda/runtime.h"

namespace trunkline::cuda::sm90 {

bool describe_boxes(CUtensorMap& map, const PagedArray& array, const Extents& extents) {
  if (extents.page_size < kBoxRows) return false;
  static const auto encode = TL_FROM_DRIVER(cuTensorMapEncodeTiled);
  constexpr int64_t kElementBytes = 2;
  const int64_t outer_sizes[] = {extents.page_size, extents.heads, extents.pages};
  const int64_t strides[] = {array.token_stride, array.head_stride, array.page_stride};

  cuuint64_t sizes[4] = {static_cast<cuuint64_t>(extents.columns)};
  cuuint64_t stride_bytes[3];
  for (int axis = 0; axis < 3; ++axis) {
    // An axis of size 1 is never stepped along, but its stride must still look valid.
    const int64_t stride = outer_sizes[axis] == 1 ? extents.columns : strides[axis];
    if (stride <= 0) return false;
    sizes[axis + 1] = outer_sizes[axis];
    stride_bytes[axis] = stride * kElementBytes;
  }
  const cuuint32_t box[] = {kBoxColumns, kBoxRows, 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  return encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, array.data, sizes, stride_bytes, box,
                steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

}  // namespace trunkline::cuda::sm90
