// TMA.
#include "stage.cuh"

namespace trunkline::cuda_model {
namespace {

TL_HOPPER_SUITE(Tma);

struct Corner {
  int32_t at[4];
};

// Boxes of 4 rows, so that every other one starts in the middle of the swizzle's pattern.
__global__ void load_boxes(const __grid_constant__ CUtensorMap map, const Corner* corners,
                           uint16_t* out) {
  Stage& stage = set_up(1);
  ptx::fence_async_proxy();
  ptx::sync_block();
  const int thread = ptx::thread_index();
  if (thread == 0) {
    ptx::prefetch(map);
    ptx::arrive_expecting(stage.full, sizeof(stage.tile));
  }
  if (thread < 4)
    ptx::copy_box(stage.tile.panels[0][4 * thread], map, corners[thread].at, stage.full);
  write_out(stage, out);
}

void expect_boxes(const std::vector<Corner>& corners) {
  // [page 3][token 5][head 2][column 96], whose strides do not grow with the map's axes.
  const DeviceArray<uint16_t> cache(count_from_1(3 * 5 * 2 * 96));
  const Tensor tensor{cache.data(), {96, 5, 2, 3}, {384, 192, 1920}, {64, 2, 2, 1}};
  CUtensorMap map;
  ASSERT_EQ(tensor.encode(map), CUDA_SUCCESS);
  const DeviceArray<uint16_t> out(16 * 64);
  check(
      run(load_boxes, {128, sizeof(Stage)}, map, DeviceArray<Corner>(corners).data(), out.data()));

  std::vector<uint16_t> expected;
  for (const auto& [at] : corners) {
    for (int i = 0; i < 4 * 64; ++i) {
      const int column = at[0] + i % 64;
      const int token = at[1] + i / 64 % 2;
      const int head = at[2] + i / 128;
      const bool inside = Range{0, 96}.contains(column) && Range{0, 5}.contains(token) &&
                          Range{0, 2}.contains(head) && Range{0, 3}.contains(at[3]);
      expected.push_back(inside ? 1 + ((at[3] * 5 + token) * 2 + head) * 96 + column : 0);
    }
  }
  EXPECT_EQ(out.read(), expected);
}

TEST_P(Tma, SwizzlesByAddress) {
  expect_boxes({{0, 0, 0, 0}, {32, 3, 0, 2}, {8, 1, 0, 1}, {0, 2, 0, 2}});
}

TEST_P(Tma, FillsPastEveryEdgeWithZeros) {
  expect_boxes({{64, 0, 0, 2}, {-8, 4, 0, 0}, {0, -1, 0, 1}, {0, 0, 1, 1}});
}

TEST_P(Tma, CountsTheBytesOfBoxesWhollyOutOfBounds) {
  expect_boxes({{128, 0, 0, 0}, {0, -2, 0, 0}, {0, 0, 0, -1}, {0, 0, 0, INT32_MAX}});
}

}  // namespace
}  // namespace trunkline::cuda_model
