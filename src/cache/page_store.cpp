#include "cache/page_store.h"

#include <cstring>

#include "cache/format.h"

namespace trunkline::cache {
namespace {

constexpr int64_t kMaxLayers = 1 << 12;
constexpr int64_t kMaxPageSize = 1 << 20;
constexpr int64_t kMaxPages = 1 << 28;
constexpr int64_t kMaxBytes = int64_t{1} << 46;

PagedCache::Format checked(const PagedCache::Format& format) {
  const auto& [layers, kv_heads, head_dim, given_v_dim, latent, page_size, dtype, device] = format;
  check_elements(kv_heads, dtype, device);
  require(layers > 0 && layers <= kMaxLayers, "layers is ", layers, ". Give 1 to ", kMaxLayers,
          ".");
  require(page_size > 0 && page_size <= kMaxPageSize, "page_size is ", page_size, ". Give 1 to ",
          kMaxPageSize, ".");
  require(!latent || given_v_dim, "v_dim is absent, but latent is set. Give the number of K's ",
          "first columns that are V, such as 512 of 576.");
  const int64_t v_dim = given_v_dim.value_or(head_dim);
  const bool may_be_wide = device.is_cpu() || latent;
  check_dim("head_dim", head_dim, may_be_wide ? kMaxQkDim : kMaxSeparateDim, dtype, device);
  check_dim("v_dim", v_dim, may_be_wide ? kMaxVDim : kMaxSeparateDim, dtype, device);
  require(!latent || v_dim <= head_dim, "v_dim is ", v_dim, ", but a latent's V is part of its ",
          head_dim, " columns. Give no more than head_dim.");
  return format;
}

}  // namespace

PageStore::PageStore(const PagedCache::Format& format, int64_t pages) : format_(checked(format)) {
  const int64_t columns = format.head_dim + (format.latent ? 0 : v_dim());
  const int64_t bytes = format.page_size * format.kv_heads * columns * size_of(format.dtype);
  pages_ = {.layers = format.layers, .pages = pages, .page_bytes = round_up(bytes, 16)};
  const int64_t most = std::min(kMaxPages, kMaxBytes / page_bytes());
  require(pages > 0 && pages <= most, "pages is ", pages, ". Give 1 to ", most, " pages of ",
          page_bytes(), " bytes.");
  memory_ = allocate(format.device, pages * page_bytes());
  pages_.data = static_cast<std::byte*>(memory_.get());
}

MutableView PageStore::k_cache(int64_t layer) const {
  const auto& [layers, kv_heads, dim, v_dim, latent, page_size, dtype, device] = format_;
  require(layer >= 0 && layer < layers, "layer is ", layer, ". Give 0 to ", layers - 1, ".");
  return {.data = pages_.at(layer, 0),
          .dtype = dtype,
          .device = device,
          .rank = 4,
          .shape = {pages_.pages, page_size, kv_heads, dim},
          .strides = {pages_.page_bytes / size_of(dtype), dim, page_size * dim, 1}};
}

MutableView PageStore::v_cache(int64_t layer) const {
  MutableView view = k_cache(layer);
  view.shape[3] = v_dim();
  if (format_.latent) return view;
  const int64_t k_bytes = format_.kv_heads * view.strides[2] * size_of(view.dtype);
  view.data = static_cast<std::byte*>(view.data) + k_bytes;
  view.strides[1] = v_dim();
  view.strides[2] = format_.page_size * v_dim();
  return view;
}

void PageStore::copy_from(const PageStore& source, std::span<const PageMove> moves,
                          Stream stream) const {
  if (moves.empty()) return;
  if (!format_.device.is_cpu()) {
    return cuda::move_pages(format_.device.index, pages_, source.pages_, moves, stream);
  }
  for (int64_t layer = 0; layer < pages_.layers; ++layer) {
    for (const auto [from, to] : moves) {
      std::memcpy(pages_.at(layer, to), source.pages_.at(layer, from), pages_.page_bytes);
    }
  }
}

}  // namespace trunkline::cache
