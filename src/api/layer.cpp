#include "api/layer.h"

#include "core/require.h"
#include "plan/settings.h"

namespace trunkline::api {
namespace {

Argument cache_argument(const char* name, const View& view, bool is_packed,
                        const char* paged_layout) {
  if (!is_packed) return {name, view, 4, paged_layout};
  const char* layout = "[total, kv_heads, dim], since cu_seqlens_k is given";
  const Argument packed(name, view, 3, layout);
  require(packed.size(0) <= kMaxLength, name, " has ", packed.size(0),
          " tokens, over the limit of ", kMaxLength, ". Split the batch.");
  return {name, with_leading_axes(view, 4), 4, layout};
}

void check_head_dim(const Argument& cache, int most) {
  const int64_t dim = cache.size(3);
  require(dim > 0 && dim <= most && dim % kDimMultiple == 0, cache.name(), " has head dim ", dim,
          ", but that must be a multiple of ", kDimMultiple, " up to ", most, ".",
          dim < most ? " Pad it with zeros." : "");
}

void check_queries(const Argument& q, const Argument& k) {
  q.require_vectors().require_device(k.device(), k.name());
  q.require_shape({q.size(0), q.size(1), k.size(3)});
  require(q.size(1) > 0 && q.size(1) % k.size(2) == 0, "q has ", q.size(1),
          " heads, not a multiple of the ", k.size(2),
          " heads of k_cache. Check that q is [tokens, q_heads, qk_dim] and k_cache is "
          "[pages, page_size, kv_heads, qk_dim]; transpose a head-major cache, which copies "
          "nothing.");
  require(q.size(1) <= kMaxHeads, "q has ", q.size(1), " heads, over the limit of ", kMaxHeads,
          ".");
  require(q.size(0) * q.size(1) <= plan::kMaxQueryHeads, "q has ", q.size(0), " tokens of ",
          q.size(1), " heads, but tokens x heads is limited to ", plan::kMaxQueryHeads,
          ". Split the batch.");
  const bool fits = q.dtype() == k.dtype() || k.dtype() == DType::float8_e4m3;
  if (q.device().is_cpu()) {
    require<TypeError>(fits || q.dtype() == DType::float32, "q has dtype ", q.dtype(),
                       ", but k_cache has ", k.dtype(),
                       ". Convert q to the cache's dtype or to float32.");
  } else {
    require<TypeError>(
        fits && q.dtype() != DType::float32, "q has dtype ", q.dtype(), " and k_cache has ",
        k.dtype(),
        ". On a GPU, convert q to bfloat16 or float16, and the cache to the same or to FP8.");
  }
}

Layer::Rope check_rope(const Inputs::Rope& views, const Argument& q, const Caches& caches,
                       bool is_packed) {
  const Argument& k = caches.k;
  const Layer::Rope rope{q.alike("q_rope", views.q, 3, "[tokens, q_heads, rope_dim]"),
                         cache_argument("k_rope_cache", views.k_cache, is_packed,
                                        "[pages, page_size, kv_heads, rope_dim]")};
  const auto check_like = [](const Argument& part, const Argument& whole) {
    part.require_vectors().require_device(whole.device(), whole.name()).require_dtype_of(whole);
  };
  check_like(rope.q, q);
  check_like(rope.k, k);
  check_head_dim(rope.k, kMaxRopeDim);
  rope.k.require_shape({k.size(0), k.size(1), k.size(2), rope.k.size(3)});
  rope.q.require_shape({q.size(0), q.size(1), rope.k.size(3)});
  require(caches.v.is_first_columns_of(k) && caches.v.size(3) == k.size(3),
          "v_cache is not the same array as k_cache, but with k_rope_cache both are the latent. "
          "Pass it twice, or join the parts of q and of k_cache.");
  return rope;
}

void check_dims_for_gpu(const Shape& shape) {
  if (shape.latent) {
    require(shape.k_dim() <= kMaxRopeDim, "k_cache has ", shape.k_dim(),
            " columns beyond those of v_cache, but a GPU takes at most ", kMaxRopeDim,
            ". Widen the view that is v_cache, and slice the output.");
    return;
  }
  require(greater(shape.qk_dim, shape.v_dim) <= kMaxSeparateDim,
          "k_cache and v_cache have head dims ", shape.qk_dim, " and ", shape.v_dim,
          ", but a GPU takes over ", kMaxSeparateDim,
          " only where V is the first columns of K. Pass k_cache[..., :v_dim], not a copy of it.");
}

/// A GPU moves FP8 only in whole packets.
void check_fp8_for_gpu(const Argument& array, int64_t dim) {
  if (array.dtype() != DType::float8_e4m3) return;
  require(dim % 16 == 0, array.name(), " has head dim ", dim,
          ", but in FP8 a GPU needs a multiple of 16. Pad it with zeros.");
  require(array.is_aligned(), array.name(),
          " has rows that do not start at multiples of 16 bytes, which a GPU needs in FP8. Pass a "
          "contiguous copy.");
}

}  // namespace

Caches::Caches(const View& k_cache, const View& v_cache, bool are_packed)
    : k(cache_argument("k_cache", k_cache, are_packed, "[pages, page_size, kv_heads, qk_dim]")),
      v(cache_argument("v_cache", v_cache, are_packed, "[pages, page_size, kv_heads, v_dim]")) {
  k.require_vectors();
  v.require_vectors()
      .require_device(k.device(), k.name())
      .require_shape({k.size(0), k.size(1), k.size(2), v.size(3)})
      .require_dtype_of(k);
  require(k.size(2) > 0, "k_cache has shape ", k.dims(), ", but needs at least 1 head.");
}

Layer::Layer(const Inputs& inputs, bool has_packed_caches)
    : q(Argument::of_tokens("q", inputs.q, 3, "[tokens, q_heads, qk_dim]")),
      caches(inputs.k_cache, inputs.v_cache, has_packed_caches) {
  const auto& [k, v] = caches;
  check_head_dim(k, kMaxQkDim);
  check_head_dim(v, kMaxVDim);
  check_queries(q, k);
  if (inputs.rope) rope = check_rope(*inputs.rope, q, caches, has_packed_caches);
  // A narrow K that is also V counts as two caches: a caller may have passed it twice only to plan,
  // and reading it again costs little.
  const bool is_latent = rope || (k.size(3) > kMaxSeparateDim && v.is_first_columns_of(k));
  shape = {.q_heads = static_cast<int32_t>(q.size(1)),
           .kv_heads = static_cast<int32_t>(k.size(2)),
           .qk_dim = static_cast<int32_t>(k.size(3) + (rope ? rope->k.size(3) : 0)),
           .v_dim = static_cast<int32_t>(v.size(3)),
           .pages = static_cast<int32_t>(k.size(0)),
           .page_size = static_cast<int32_t>(greater<int64_t>(k.size(1), 1)),
           .q_dtype = q.dtype(),
           .kv_dtype = k.dtype(),
           .latent = is_latent};
  if (q.device().is_cpu()) return;
  check_dims_for_gpu(shape);
  check_fp8_for_gpu(k, k.size(3));
  check_fp8_for_gpu(v, v.size(3));
  check_fp8_for_gpu(q, q.size(2));
  if (!rope) return;
  check_fp8_for_gpu(rope->k, rope->k.size(3));
  check_fp8_for_gpu(rope->q, rope->q.size(2));
}

void Layer::require_plan_for(const Shape& planned, Device device) const {
  q.require_device(device, "the plan");
  require<TypeError>(shape.q_dtype == planned.q_dtype && shape.kv_dtype == planned.kv_dtype,
                     "q and k_cache have dtypes ", shape.q_dtype, " and ", shape.kv_dtype,
                     ", but the plan is for ", planned.q_dtype, " and ", planned.kv_dtype,
                     ". Make a plan for these arrays.");
  Shape sizes = shape;
  sizes.latent = planned.latent;
  sizes.repeats = planned.repeats;
  sizes.kv_heads *= planned.repeats;
  require(sizes == planned, "q, k_cache and v_cache have shapes ", q.dims(), ", ", caches.k.dims(),
          " and ", caches.v.dims(), ", but the plan is for ", planned.q_heads, "/",
          planned.cache_heads(), " heads of dims ", planned.qk_dim, "/", planned.v_dim, " in ",
          planned.pages, " pages of ", planned.page_size, ". Make a plan for these arrays.");
  require(!planned.latent || caches.v.is_first_columns_of(caches.k),
          "v_cache is not a view of the first columns of k_cache, as it was when the plan was "
          "made. Pass k_cache[..., :v_dim], or make a plan for these arrays.");
  require(planned.latent || !rope,
          "k_rope_cache is given, but the plan was made without. Make a plan for these arrays.");
}

Problem Layer::problem(const Shape& planned) const {
  const int64_t first = planned.latent && planned.k_dim() > 0 ? planned.v_dim : 0;
  return {.shape = planned,
          .tokens = static_cast<int32_t>(q.size(0)),
          .q = rope ? rope->q.tokens() : q.tokens(first),
          .qv = q.tokens(),
          .k = rope ? rope->k.pages() : caches.k.pages(first),
          .v = caches.v.pages(),
          .result = {},
          .scoring = {},
          .ending = {}};
}

}  // namespace trunkline::api
