// Copies between the pages of a cache, in all of its layers.
#pragma once

#include <cstddef>

#include "core/portable.h"

namespace trunkline {

struct PageMove {
  int32_t from = 0;
  int32_t to = 0;
};

/// [layer, page, byte]. A page's bytes are a multiple of 16.
struct PageMemory {
  std::byte* data = nullptr;
  int64_t layers = 0;
  int64_t pages = 0;
  int64_t page_bytes = 0;

  TL_INLINE std::byte* at(int64_t layer, int64_t page) const {
    return data + (layer * pages + page) * page_bytes;
  }
};

}  // namespace trunkline
