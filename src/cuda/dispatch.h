// Which GPUs this build can run on, and with which kernel.
#pragma once

#include "cuda/kernels.h"

namespace trunkline::cuda {

/// Throws unless this build can run on the device.
void require_supported(int device);

/// Both throw likewise.
const AttendKernel& kernel_for(int device);
Hardware hardware_of(int device, int sm_margin);

}  // namespace trunkline::cuda
