#include "api/checks.h"

#include <algorithm>
#include <cmath>

#include "api/layer.h"
#include "api/overlap.h"
#include "core/require.h"
#include "core/state.h"

namespace trunkline::api {
namespace {

constexpr int kMaxSplits = 256;

/// `source` gives the device. The output may take its place, since each of its rows is read before
/// that row is written; it may not touch the `others`.
Result check_outputs(const Outputs& outputs, const Argument& source,
                     std::initializer_list<const Argument*> others, int64_t tokens, int64_t heads,
                     int64_t dim) {
  const auto check = [&](const Argument& output) {
    output.require_device(source.device(), source.name()).require_distinct_elements();
    for (const Argument* other : others) {
      if (other != nullptr) output.require_apart_from(*other);
    }
    return output.tokens();
  };
  const Argument out("out", outputs.out, 3, "[tokens, heads, v_dim]");
  Result result{.out = check(out.require_vectors().require_shape({tokens, heads, dim})),
                .dtype = out.dtype(),
                .lse = {}};
  if (!out.is_slice_of(source)) out.require_apart_from(source);
  if (outputs.lse) {
    const Argument lse("lse", *outputs.lse, 2, "[tokens, heads]");
    result.lse = check(lse.require_float32().require_shape({tokens, heads}));
    lse.require_apart_from(source).require_apart_from(out);
  }
  return result;
}

int64_t check_bound(int64_t bound, const char* side) {
  require(bound >= -1, "window has a ", side, " bound of ", bound,
          ". Give a number of tokens, or -1 for no bound.");
  return bound == -1 ? Mask::kUnbounded : lesser(bound, Mask::kUnbounded);
}

}  // namespace

Shape check_shape(const Inputs& inputs) { return Layer(inputs).shape; }

plan::Settings check_options(const PlanOptions& options, const Shape& shape) {
  require(options.num_splits >= 0 && options.num_splits <= kMaxSplits, "num_splits is ",
          options.num_splits, ". Give 1 to ", kMaxSplits, ", or 0 to let the planner choose.");
  require(options.num_splits == 0 || !options.batch_invariant, "num_splits is ", options.num_splits,
          ", but with batch_invariant the cuts are at fixed positions. Leave num_splits at 0.");
  require(options.sm_margin >= 0, "sm_margin is ", options.sm_margin,
          ". Give the number of SMs to leave free, or 0.");
  const int64_t right = check_bound(options.window.right, "right");
  return {.shape = shape,
          .mask = {check_bound(options.window.left, "left"), options.causal ? 0 : right},
          .share = options.share,
          .batch_invariant = options.batch_invariant,
          .forced_splits = options.num_splits};
}

Problem check_run(const Inputs& inputs, const Outputs& outputs, const RunOptions& options,
                  const Shape& shape, Device device) {
  const Layer layer(inputs);
  const auto& [q, caches, rope, given] = layer;
  layer.require_plan_for(shape, device);
  Problem problem = layer.problem(shape);
  const Result result = problem.result = check_outputs(
      outputs, q, {&caches.k, &caches.v, rope ? &rope->q : nullptr, rope ? &rope->k : nullptr},
      q.size(0), shape.q_heads, shape.v_dim);
  require<TypeError>(result.dtype == q.dtype() || result.dtype == DType::float32, "out has dtype ",
                     result.dtype, ". Give it q's dtype, ", q.dtype(), ", or float32.");

  const double scale = options.scale.value_or(1 / std::sqrt(shape.qk_dim));
  require(std::abs(scale) < 1e38, "scale is ", scale, ". Give a finite float32 value.");
  const bool is_unit = scale > 1e-30;
  const double unit = is_unit ? scale : 1;
  problem.prescale = is_unit ? 1 : static_cast<float>(scale);
  problem.unit = {static_cast<float>(unit / std::log(2.0)), static_cast<float>(unit)};
  return problem;
}

void check_workspace_is_apart(const Buffer& workspace, const Inputs& inputs,
                              const Outputs& outputs) {
  // As 16-bit elements, the smallest that a view has, it lacks only bytes that are never used.
  const auto* first = static_cast<const std::byte*>(workspace.data);
  const auto skipped = static_cast<int64_t>(reinterpret_cast<uintptr_t>(first) % 2);
  const View used = View::contiguous(first + skipped, DType::float16,
                                     {(static_cast<int64_t>(workspace.bytes) - skipped) / 2});
  const auto check = [&](const char* name, const View& view) {
    const bool is_empty = std::count(view.shape.begin(), view.shape.begin() + view.rank, 0) > 0;
    require(is_empty || !overlap(used, view), "workspace overlaps ", name,
            " in memory, and the call writes to it. Give the workspace memory of its own.");
  };
  check("q", inputs.q);
  check("k_cache", inputs.k_cache);
  check("v_cache", inputs.v_cache);
  if (inputs.rope) {
    check("q_rope", inputs.rope->q);
    check("k_rope_cache", inputs.rope->k_cache);
  }
  check("out", outputs.out);
  if (outputs.lse) check("lse", *outputs.lse);
}

MergeProblem check_merge(const View& outs_view, const View& lses_view, const Outputs& outputs) {
  const Argument outs("outs", outs_view, 4, "[parts, tokens, heads, dim]");
  const Argument lses("lses", lses_view, 3, "[parts, tokens, heads]");
  outs.require_vectors();
  require(outs.size(3) > 0, "outs has shape ", outs.dims(), ", but needs a dim of at least 1.");
  lses.require_float32()
      .require_device(outs.device(), outs.name())
      .require_shape({outs.size(0), outs.size(1), outs.size(2)});
  return {.outs = outs.pages(),
          .lses = lses.pages(),
          .outs_dtype = outs.dtype(),
          .result = check_outputs(outputs, outs, {&lses}, outs.size(1), outs.size(2), outs.size(3)),
          .parts = outs.size(0),
          .tokens = outs.size(1),
          .heads = outs.size(2),
          .dim = static_cast<int32_t>(outs.size(3))};
}

AppendProblem check_append(const View& k_view, const View& v_view, const MutableView& k_cache,
                           const MutableView& v_cache, const View& slots_view) {
  const Caches caches(k_cache, v_cache);
  const Argument k("k", k_view, 3, "[tokens, kv_heads, qk_dim]");
  const Argument v("v", v_view, 3, "[tokens, kv_heads, v_dim]");
  const Argument slots("slots", slots_view, 1, "[tokens]");
  const auto side = [&](const Argument& from, const Argument& cache) {
    cache.require_distinct_elements();
    from.require_vectors()
        .require_device(cache.device(), cache.name())
        .require_shape({k.size(0), cache.size(2), cache.size(3)});
    return AppendProblem::Side{from.tokens(), cache.pages(), static_cast<int32_t>(cache.size(3))};
  };
  AppendProblem problem{.k = side(k, caches.k),
                        .v = side(v, caches.v),
                        .from_dtype = k.dtype(),
                        .to_dtype = caches.k.dtype(),
                        .slots = slots.indices(),
                        .tokens = k.size(0),
                        .heads = k.size(1),
                        .pages = caches.k.size(0),
                        .page_size = caches.k.size(1)};
  require<TypeError>(v.dtype() == k.dtype(), "v has dtype ", v.dtype(), ", but k has ", k.dtype(),
                     ". Give them one dtype.");
  slots.require_integers().require_device(k.device(), "k_cache").require_shape({k.size(0)});
  if (caches.v.is_first_columns_of(caches.k) && !caches.v.empty()) {
    require(v.is_first_columns_of(k),
            "v_cache overlaps k_cache as its first columns, but v is not the same view of k. For a "
            "latent, pass k[..., :v_dim]; otherwise, give V a cache of its own.");
    problem.v.dim = 0;  // a latent, which is written with k
  } else {
    caches.v.require_apart_from(caches.k);
  }
  for (const Argument* given : {&k, &v, &slots}) {
    caches.k.require_apart_from(*given);
    caches.v.require_apart_from(*given);
  }

  const int64_t capacity = problem.pages * problem.page_size;
  for (int64_t i = 0; k.device().is_cpu() && i < problem.tokens; ++i) {
    require(problem.slots.at(i) < capacity, "slots[", i, "] is ", problem.slots.at(i),
            ", but the cache has only ", capacity, " slots (", problem.pages, " pages of ",
            problem.page_size, "). Use a lower slot or a larger cache.");
  }
  return problem;
}

}  // namespace trunkline::api
