#include "api/layer.h"

#include "core/require.h"
#include "plan/settings.h"

namespace trunkline::api {
namespace {

constexpr int kMaxHeads = 1 << 16;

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
  if (q.device().is_cpu()) {
    require<TypeError>(q.dtype() == k.dtype() || q.dtype() == DType::float32, "q has dtype ",
                       q.dtype(), ", but k_cache has ", k.dtype(),
                       ". Convert q to the cache's dtype or to float32.");
  } else {
    require<TypeError>(q.dtype() == k.dtype() && q.dtype() != DType::float32, "q has dtype ",
                       q.dtype(), " and k_cache has ", k.dtype(),
                       ". On a GPU, convert both to bfloat16 or both to float16.");
  }
}

Layer::Rope check_rope(const Inputs::Rope& views, const Argument& q, const Caches& caches) {
  const Argument& k = caches.k;
  const Layer::Rope rope{
      {"q_rope", views.q, 3, "[tokens, q_heads, rope_dim]"},
      {"k_rope_cache", views.k_cache, 4, "[pages, page_size, kv_heads, rope_dim]"}};
  const auto check_like = [](const Argument& part, const Argument& whole) {
    part.require_vectors().require_device(whole.device(), whole.name());
    require<TypeError>(part.dtype() == whole.dtype(), part.name(), " has dtype ", part.dtype(),
                       ", but ", whole.name(), " has ", whole.dtype(), ". Give them one dtype.");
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

}  // namespace

Caches::Caches(const View& k_cache, const View& v_cache)
    : k("k_cache", k_cache, 4, "[pages, page_size, kv_heads, qk_dim]"),
      v("v_cache", v_cache, 4, "[pages, page_size, kv_heads, v_dim]") {
  k.require_vectors();
  v.require_vectors()
      .require_device(k.device(), k.name())
      .require_shape({k.size(0), k.size(1), k.size(2), v.size(3)});
  require<TypeError>(v.dtype() == k.dtype(), "v_cache has dtype ", v.dtype(), ", but k_cache has ",
                     k.dtype(), ". Give them one dtype.");
  require(k.size(1) > 0 && k.size(2) > 0, "k_cache has shape ", k.dims(),
          ", but needs a page size and a number of heads of at least 1.");
}

Layer::Layer(const Inputs& inputs)
    : q("q", inputs.q, 3, "[tokens, q_heads, qk_dim]"), caches(inputs.k_cache, inputs.v_cache) {
  const auto& [k, v] = caches;
  check_head_dim(k, kMaxQkDim);
  check_head_dim(v, kMaxVDim);
  check_queries(q, k);
  if (inputs.rope) rope = check_rope(*inputs.rope, q, caches);
  // A smaller K may stand in for V just while planning, and its second reading hits the cache.
  const bool is_latent = rope || (k.size(3) > kMaxSeparateDim && v.is_first_columns_of(k));
  shape = {.q_heads = static_cast<int32_t>(q.size(1)),
           .kv_heads = static_cast<int32_t>(k.size(2)),
           .qk_dim = static_cast<int32_t>(k.size(3) + (rope ? rope->k.size(3) : 0)),
           .v_dim = static_cast<int32_t>(v.size(3)),
           .pages = static_cast<int32_t>(k.size(0)),
           .page_size = static_cast<int32_t>(k.size(1)),
           .q_dtype = q.dtype(),
           .kv_dtype = k.dtype(),
           .latent = is_latent};
  if (!q.device().is_cpu()) check_dims_for_gpu(shape);
}

void Layer::require_plan_for(const Shape& planned, Device device) const {
  q.require_device(device, "the plan");
  require<TypeError>(shape.q_dtype == planned.q_dtype && shape.kv_dtype == planned.kv_dtype,
                     "q and k_cache have dtypes ", shape.q_dtype, " and ", shape.kv_dtype,
                     ", but the plan is for ", planned.q_dtype, " and ", planned.kv_dtype,
                     ". Make a plan for these arrays.");
  Shape sizes = shape;
  sizes.latent = planned.latent;
  require(sizes == planned, "q, k_cache and v_cache have shapes ", q.dims(), ", ", caches.k.dims(),
          " and ", caches.v.dims(), ", but the plan is for ", planned.q_heads, "/",
          planned.kv_heads, " heads of dims ", planned.qk_dim, "/", planned.v_dim, " in ",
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
          .unit = {}};
}

}  // namespace trunkline::api
