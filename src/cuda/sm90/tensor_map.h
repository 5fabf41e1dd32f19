// Describes an array to TMA.
#pragma once

#include <cuda.h>

#include "core/arrays.h"

namespace trunkline::cuda::sm90 {

/// What one copy moves: a strip of one panel.
constexpr int kBoxColumns = 64;
constexpr int kBoxRows = 16;

/// Of an array of 16-bit columns. A box's corner names them in this order too.
struct Extents {
  int64_t columns;
  int64_t page_size;
  int64_t heads;
  int64_t pages;
};

/// With the 128-byte swizzle. False if TMA cannot walk these strides, or a page is less than a box.
bool describe_boxes(CUtensorMap& map, const PagedArray& array, const Extents& extents);

}  // namespace trunkline::cuda::sm90
