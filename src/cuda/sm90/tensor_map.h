// Describes a cache to TMA.
#pragma once

#include <cuda.h>

#include "core/problem.h"

namespace trunkline::cuda::sm90 {

/// The axes are dim, token in page, head and page, and a box is `box_columns` by `box_tokens`, with
/// the 128-byte swizzle. False if TMA cannot walk these strides.
bool describe_cache(CUtensorMap& map, const PagedArray& cache, const Shape& shape, int dim,
                    int box_columns, int box_tokens);

}  // namespace trunkline::cuda::sm90
