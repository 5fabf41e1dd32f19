#include "api/appending.h"

#include <sstream>
#include <string>

#include "core/require.h"

namespace trunkline::api {
namespace {

/// `like` gives the tokens, of which `columns` may be turned.
Rotation check_rotary(const Rotary& rotary, const Argument& like, int64_t columns, Reads& reads) {
  const char* layout = "[max_positions, rotary_dim / 2]";
  const Argument& cos = reads.add({"rotary_cos", rotary.cos, 2, layout});
  const Argument& sin = reads.add({"rotary_sin", rotary.sin, 2, layout});
  for (const Argument* table : {&cos, &sin}) {
    table->require_floats().require_rows().require_device(like.device(), like.name());
  }
  sin.require_shape({cos.size(0), cos.size(1)}).require_dtype_of(cos);
  const int64_t most = lesser<int64_t>(columns, kMaxRotaryDim) / 2;
  require(cos.size(1) > 0 && cos.size(1) <= most, "rotary_cos has shape ", cos.dims(), ", but ",
          like.name(), " has ", columns, " columns to turn. Give it 1 to ", most,
          " columns, one for each pair.");
  Rotation rotation{.cos = cos.tokens(),
                    .sin = sin.tokens(),
                    .dtype = cos.dtype(),
                    .pairs = static_cast<int32_t>(cos.size(1)),
                    .max_positions = static_cast<int32_t>(cos.size(0)),
                    .is_interleaved = rotary.interleaved,
                    .positions = {},
                    .sequence_tokens = like.tokens().sequence_tokens};
  if (rotary.positions) {
    const Argument& positions =
        reads.add(like.alike("positions", *rotary.positions, 1, "[tokens]"));
    positions.require_integers().require_device(like.device(), like.name());
    rotation.positions = positions.require_shape({like.size(0)}).indices();
  }
  return rotation;
}

void require_positions(const Rotary& rotary) {
  require(rotary.positions.has_value(),
          "rotary_cos is given without positions. Pass each token's position in its sequence.");
}

AppendProblem::Side check_side(const Argument& from, const Argument& cache, const Argument& k,
                               int64_t first_column = 0) {
  cache.require_distinct_elements();
  from.require_vectors()
      .require_device(cache.device(), cache.name())
      .require_shape({k.size(0), cache.size(2), cache.size(3)})
      .require_dtype_of(k);
  return {from.tokens(first_column), cache.pages(first_column),
          static_cast<int32_t>(cache.size(3) - first_column)};
}

bool holds_latent(const Caches& caches) {
  return caches.v.is_first_columns_of(caches.k) && !caches.v.empty();
}

/// Of a latent, the side for K is what lies beyond V.
AppendProblem check_sides(const Argument& k, const Argument& v, const Caches& caches,
                          bool is_latent) {
  AppendProblem problem{.k = check_side(k, caches.k, k, is_latent ? caches.v.size(3) : 0),
                        .v = check_side(v, caches.v, k),
                        .from_dtype = k.dtype(),
                        .to_dtype = caches.k.dtype(),
                        .tokens = k.size(0),
                        .kv_heads = k.size(1),
                        .pages = caches.k.size(0),
                        .page_size = caches.k.size(1)};
  if (is_latent) {
    require(v.is_first_columns_of(k),
            "v_cache overlaps k_cache as its first columns, but v is not the same view of k. For a "
            "latent, pass k[..., :v_dim]; otherwise, give V a cache of its own.");
  } else {
    caches.v.require_apart_from(caches.k);
  }
  return problem;
}

/// Two arrays on a GPU could be compared only by waiting for it, so they count as different.
bool are_equal(const Factors& a, const Factors& b, const Broadcast& to) {
  if (a.data == b.data && a.constant == b.constant && a.request_stride == b.request_stride &&
      a.head_stride == b.head_stride) {
    return true;
  }
  if (!to.device.is_cpu()) return false;
  const int32_t requests = lesser(a.requests, b.requests);
  for (int32_t request = 0; request < (requests == INT32_MAX ? 1 : requests); ++request) {
    for (int32_t head = 0; head < to.heads; ++head) {
      if (a.at(request, head) != b.at(request, head)) return false;
    }
  }
  return true;
}

std::string describe(const Factors& scale) {
  std::ostringstream number;
  number << scale.constant;
  return scale.varies() ? "an array" : number.str();
}

void add_scales(AppendProblem& problem, const Scale& k_scale, const Scale& v_scale,
                const Caches& caches, std::optional<int64_t> requests, Reads& reads) {
  const Broadcast to{requests, problem.kv_heads, caches.k.device()};
  const bool is_quantised =
      problem.from_dtype == DType::float8_e4m3 && problem.to_dtype == DType::float8_e4m3;
  const auto check = [&](const char* name, const Scale& scale) {
    const Factors factors = check_scale(name, scale, to, reads);
    if (is_quantised) return Factors{};
    require(factors.constant != 0, name, " is 0, but new tokens are divided by it. Give another.");
    return factors;
  };
  problem.k.scale = check("k_scale", k_scale);
  problem.v.scale = check("v_scale", v_scale);
  if (!holds_latent(caches) || are_equal(problem.k.scale, problem.v.scale, to)) return;
  fail("v_scale (", describe(problem.v.scale), ") is not the same as k_scale (",
       describe(problem.k.scale),
       "), but a latent is stored once, with one scale. Pass one number or array as both.");
}

/// `to` may be `from` itself.
AppendProblem::Queries check_queries(const Argument& from, const Argument& to, int64_t first_column,
                                     const Reads& reads) {
  to.require_vectors()
      .require_device(from.device(), from.name())
      .require_shape({from.size(0), from.size(1), from.size(2)})
      .require_dtype_of(from)
      .require_distinct_elements();
  if (!to.is_slice_of(from)) to.require_apart_from(from);
  reads.require_apart_from(to);
  return {from.tokens(first_column), to.tokens(first_column), from.dtype(),
          static_cast<int32_t>(from.size(2) - first_column), static_cast<int32_t>(from.size(1))};
}

}  // namespace

AppendProblem check_append(const View& k_view, const View& v_view, const MutableView& k_cache,
                           const MutableView& v_cache, const View& slots_view,
                           const AppendOptions& options) {
  Reads reads;
  const Caches caches(k_cache, v_cache);
  require(caches.k.size(1) > 0, "k_cache has shape ", caches.k.dims(),
          ", but needs a page size of at least 1.");
  const Argument& k = reads.add({"k", k_view, 3, "[tokens, kv_heads, qk_dim]"});
  const Argument& v = reads.add({"v", v_view, 3, "[tokens, kv_heads, v_dim]"});
  const Argument& slots = reads.add({"slots", slots_view, 1, "[tokens]"});
  AppendProblem problem = check_sides(k, v, caches, holds_latent(caches));
  slots.require_integers().require_device(k.device(), "k_cache").require_shape({k.size(0)});
  problem.slots = slots.indices();
  // Nothing is read back here, so a latent needs no v_scale.
  const bool has_one_scale = holds_latent(caches) && is_one(options.v_scale);
  add_scales(problem, options.k_scale, has_one_scale ? options.k_scale : options.v_scale, caches, 1,
             reads);
  if (options.rotary) {
    require_positions(*options.rotary);
    problem.rotation = check_rotary(*options.rotary, k, problem.k.dim, reads);
  }
  reads.require_apart_from(caches.k);
  reads.require_apart_from(caches.v);
  return problem;
}

AppendProblem check_rotate(const View& x_view, const Rotary& rotary, const MutableView& out) {
  Reads reads;
  const char* layout = "[tokens, heads, dim]";
  const Argument x = Argument::of_tokens("x", x_view, 3, layout);
  x.require_vectors();
  require_positions(rotary);
  const Rotation rotation = check_rotary(rotary, x, x.size(2), reads);
  return {.q = check_queries(x, x.alike("out", out, 3, layout), 0, reads),
          .rotation = rotation,
          .tokens = x.size(0)};
}

AppendProblem check_appended(const Inputs::Appended& appended, const RunOptions& options,
                             const Layer& layer, Problem& problem, Reads& reads) {
  const auto& [q, caches, rope, shape] = layer;
  const Argument& k = reads.add(q.alike("k", appended.k, 3, "[tokens, kv_heads, qk_dim]"));
  const Argument& v = reads.add(q.alike("v", appended.v, 3, "[tokens, kv_heads, v_dim]"));
  k.require_shape({q.size(0), caches.k.size(2), caches.k.size(3)});
  // Empty caches cannot show that they are a latent, but that decides which columns of q are
  // turned.
  const bool is_latent = holds_latent(caches) || (problem.shape.latent && v.is_first_columns_of(k));
  AppendProblem append = check_sides(k, v, caches, is_latent);
  require(appended.k_rope.has_value() == rope.has_value(),
          rope ? "k is given without k_rope, which k_rope_cache needs. Pass it too."
               : "k_rope is given without k_rope_cache. Pass that too, or join k_rope to k.");
  if (rope) {
    const char* layout = "[tokens, kv_heads, rope_dim]";
    append.k = check_side(reads.add(q.alike("k_rope", *appended.k_rope, 3, layout)), rope->k, k);
    rope->k.require_apart_from(caches.k);
  }

  std::optional<Argument> rotated;
  if (appended.rotary) {
    require(problem.shape.latent || !holds_latent(caches),
            "rotary_cos is given, but k_cache is a latent too narrow to be taken for one. Pass its "
            "rotary part as k_rope_cache.");
    require(appended.rotated_q.has_value(),
            "rotary is given without rotated_q. Pass room for the turned q, or q itself.");
    append.rotation = check_rotary(*appended.rotary, q, append.k.dim, reads);
    const Argument& source = rope ? rope->q : q;
    rotated = q.alike("rotated_q", *appended.rotated_q, 3, "[tokens, q_heads, dim]");
    append.q = check_queries(source, *rotated, source.size(2) - append.k.dim, reads);
    if (rope) rotated->require_apart_from(q);
    problem.q = append.q.to;
  }
  add_scales(append, options.k_scale, options.v_scale, caches, std::nullopt, reads);

  for (const Argument* cache : {&caches.k, &caches.v, rope ? &rope->k : nullptr}) {
    if (cache == nullptr) continue;
    reads.require_apart_from(*cache);
    cache->require_apart_from(q);
    if (rope) cache->require_apart_from(rope->q);
    if (rotated) cache->require_apart_from(*rotated);
  }
  return append;
}

void check_places(const AppendProblem& problem) {
  const int64_t capacity = problem.pages * problem.page_size;
  for (int64_t i = 0; problem.slots.is_given && i < problem.tokens; ++i) {
    require(problem.slots.at(i) < capacity, "slots[", i, "] is ", problem.slots.at(i),
            ", but the cache has only ", capacity, " slots (", problem.pages, " pages of ",
            problem.page_size, "). Use a lower slot or a larger cache.");
  }
  const Rotation& rotation = problem.rotation;
  for (int64_t i = 0; rotation.pairs > 0 && i < problem.rows; ++i) {
    const Row row = problem.row(i);
    if (row.is_padding() || (problem.q.heads == 0 && row.slot < 0)) continue;
    const int64_t position = rotation.position_of(row);
    require(rotation.has(position), "rotary_cos has ", rotation.max_positions, " rows, but token ",
            row.token, " is at position ", position,
            position < 0 ? ". Correct positions." : ". Pass longer tables.");
  }
}

}  // namespace trunkline::api
