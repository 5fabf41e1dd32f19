// ldmatrix and mma.sync.
#include "cuda/ptx/mma.cuh"

#include "device/block.h"
#include "device/fragments.h"

namespace trunkline::cuda_model {
namespace {

void load_matrices(uint32_t* matrices, const void* row, bool transposed) {
  struct {
    uint32_t* matrices;
    const std::byte* row;
  } mine{matrices, block().shared.at(row, kChunkBytes, kChunkBytes, "ldmatrix")};
  block().shared.note_ldmatrix(mine.row, ptx::thread_index());

  block().warp().collective(transposed ? "ldmatrix.trans" : "ldmatrix", mine, [=](auto of) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      uint16_t values[8][8];
      for (int i = 0; i < 8; ++i) std::memcpy(values[i], of(matrix * 8 + i).row, kChunkBytes);
      for (int lane = 0; lane < kWarpThreads; ++lane) {
        const auto half = [&](int element) -> uint32_t {
          const auto [i, j] = in_rows(lane, element);
          return transposed ? values[j][i] : values[i][j];
        };
        of(lane).matrices[matrix] = half(0) | half(1) << 16;
      }
    }
  });
}

}  // namespace

void mma(Format format, float* d, const uint32_t* a, const uint32_t* b) {
  struct {
    float* d;
    const uint32_t* a;
    const uint32_t* b;
  } mine{d, a, b};

  block().warp().collective("mma", mine, [=](auto of) {
    constexpr int kColumns = 8;
    WarpProduct<kColumns> product;
    for (int lane = 0; lane < kWarpThreads; ++lane) {
      product.take_a(lane, format, of(lane).a);
      for (int element = 0; element < 4; ++element) {
        const auto [k, column] = in_b(lane, element);
        product.b[k][column] = element_of(format, of(lane).b, element);
      }
    }
    product.multiply(kColumns);
    for (int lane = 0; lane < kWarpThreads; ++lane) product.add_to(lane, of(lane).d, kColumns);
  });
}

}  // namespace trunkline::cuda_model

namespace trunkline::ptx {

void load_matrices(uint32_t (&matrices)[4], const void* row) {
  cuda_model::load_matrices(matrices, row, false);
}

void load_matrices_transposed(uint32_t (&matrices)[4], const void* row) {
  cuda_model::load_matrices(matrices, row, true);
}

}  // namespace trunkline::ptx
