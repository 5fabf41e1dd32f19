// TMA: tensor maps, and the copies that they describe.
#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>

#include "cuda/ptx/copy.cuh"
#include "device/block.h"

namespace trunkline::cuda_model {
namespace {

constexpr int kRank = 4;
constexpr int kElementBytes = 2;
constexpr int kRowBytes = 128;
constexpr int kRowElements = kRowBytes / kElementBytes;

using Coordinates = std::array<int64_t, kRank>;

/// What the model keeps in a `CUtensorMap`. Axis 0 is the innermost.
struct TensorMap {
  static constexpr uint64_t kEncoded = 0x7E25'02AA'9000'0001;

  uint64_t tag;
  const std::byte* data;
  Coordinates extents;
  Coordinates stride_bytes;
  Coordinates box;

  int64_t box_rows() const { return box[1] * box[2] * box[3]; }
  int64_t box_bytes() const { return box_rows() * kRowBytes; }

  /// Reads one row of a box, with zeros for what is out of bounds.
  std::array<std::byte, kRowBytes> read_row(const Coordinates& corner, int64_t row) const {
    std::array<std::byte, kRowBytes> bytes{};
    int64_t offset = 0;
    for (int axis = 1; axis < kRank; row /= box[axis++]) {
      const int64_t index = corner[axis] + row % box[axis];
      if (index < 0 || index >= extents[axis]) return bytes;
      offset += index * stride_bytes[axis];
    }
    const int64_t begin = std::max<int64_t>(corner[0], 0);
    const int64_t end = std::min(corner[0] + kRowElements, extents[0]);
    if (begin < end) {
      std::memcpy(&bytes[(begin - corner[0]) * kElementBytes],
                  data + offset + begin * kElementBytes, (end - begin) * kElementBytes);
    }
    return bytes;
  }
};
static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap));

bool is_aligned(const void* pointer, uintptr_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

// Strides need not grow with the axis: the driver's documentation pictures them so, but the driver
// takes any order.
TensorMap encode_map(const void* data, uint32_t rank, const uint64_t* extents,
                     const uint64_t* stride_bytes, const uint32_t* box, const uint32_t* steps) {
  if (rank != kRank) fault("the model has only rank 4, not ", rank);
  if (data == nullptr || !is_aligned(data, 16))
    fault("the tensor is null or not aligned to 16 bytes");
  TensorMap map{TensorMap::kEncoded, static_cast<const std::byte*>(data), {}, {}, {}};
  for (int axis = 0; axis < kRank; ++axis) {
    if (extents[axis] < 1 || extents[axis] > 1ULL << 32) {
      fault("axis ", axis, " has extent ", extents[axis], ", not 1 to 2^32");
    }
    if (box[axis] < 1 || box[axis] > 256) {
      fault("axis ", axis, " has a box of ", box[axis], ", not 1 to 256");
    }
    if (steps[axis] != 1) fault("the model has only element strides of 1, not ", steps[axis]);
    map.extents[axis] = static_cast<int64_t>(extents[axis]);
    map.box[axis] = box[axis];
  }
  for (int axis = 1; axis < kRank; ++axis) {
    const uint64_t stride = stride_bytes[axis - 1];
    if (stride % 16 != 0 || stride >= 1ULL << 40) {
      fault("axis ", axis, " has a stride of ", stride, " bytes, not a multiple of 16 below 2^40");
    }
    map.stride_bytes[axis] = static_cast<int64_t>(stride);
  }
  if (box[0] > kRowElements) fault("a box of ", box[0], " elements is wider than the swizzle");
  if (box[0] < kRowElements) fault("the model has only boxes as wide as the swizzle");
  return map;
}

void land_box(uint32_t address, const TensorMap& map, const Coordinates& corner) {
  SharedMemory& shared = block().shared;
  for (int64_t row = 0; row < map.box_rows(); ++row) {
    const auto bytes = map.read_row(corner, row);
    for (int byte = 0; byte < kRowBytes; byte += kChunkBytes, address += kChunkBytes) {
      std::byte* chunk = shared.at(swizzled(address), kChunkBytes, kChunkBytes, "TMA");
      std::memcpy(chunk, &bytes[byte], kChunkBytes);
      shared.note_tensor_copy(chunk);
    }
  }
}

}  // namespace
}  // namespace trunkline::cuda_model

using namespace trunkline::cuda_model;

void trunkline::ptx::copy_box(void* shared, const CUtensorMap& map, const int32_t (&corner)[4],
                              Barrier& barrier, Reuse /*reuse*/) {
  require_hopper_or_later("TMA");
  TensorMap decoded;
  std::memcpy(&decoded, &map, sizeof(decoded));
  if (decoded.tag != TensorMap::kEncoded) fault("TMA is given a tensor map that was never encoded");
  if (corner[0] % (16 / kElementBytes) != 0) {
    fault("TMA needs alignment to 16 bytes, but its box starts at element ", corner[0]);
  }
  std::byte* destination = block().shared.at(shared, decoded.box_bytes(), kRowBytes, "TMA");
  block().shared.check_overwrite(destination, decoded.box_bytes());
  std::memset(destination, kPoison, decoded.box_bytes());

  MBarrier& counter = MBarrier::of(barrier);
  const Coordinates from = {corner[0], corner[1], corner[2], corner[3]};
  block().scheduler.start(counter.waiters(),
                          [&counter, decoded, from, to = shared_address(shared)] {
                            land_box(to, decoded, from);
                            counter.owe(0, -decoded.box_bytes());
                          });
}

void trunkline::ptx::prefetch(const CUtensorMap&) { require_hopper_or_later("TMA"); }

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType, cuuint32_t rank,
                                void* address, const cuuint64_t* extents,
                                const cuuint64_t* stride_bytes, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave, CUtensorMapSwizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  try {
    CUcontext context = nullptr;
    cuCtxGetCurrent(&context);
    if (context == nullptr) fault("the thread has no context");
    require_hopper_or_later("TMA");
    if (!is_aligned(map, 64)) fault("the map is not aligned to 64 bytes");
    const TensorMap contents = encode_map(address, rank, extents, stride_bytes, box, steps);
    std::memcpy(map, &contents, sizeof(contents));
    return CUDA_SUCCESS;
  } catch (const Fault& refusal) {
    std::fprintf(stderr, "cuTensorMapEncodeTiled: %s\n", refusal.message.c_str());
    return CUDA_ERROR_INVALID_VALUE;
  }
}
