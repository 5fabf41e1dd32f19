// Whether strided arrays have memory in common. Their address ranges do not tell, since K and V are
// often interleaved in one pool.
#pragma once

#include "trunkline/view.h"

namespace trunkline::api {

/// Both must have elements. False as well if a short search cannot settle it, which takes strides
/// that no slicing of one array gives.
bool overlap(const View& a, const View& b);

/// True unless each axis steps over all the axes with shorter strides.
bool may_overlap_itself(const View& view);

}  // namespace trunkline::api
