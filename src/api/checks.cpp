#include "api/checks.h"

#include "api/appending.h"
#include "core/require.h"

namespace trunkline::api {
namespace {

constexpr int kMaxSplits = 256;

struct Written {
  Argument out;
  std::optional<Argument> lse;

  /// `like` gives the device and the layout of the tokens.
  Written(const Outputs& outputs, const Argument& like, int64_t tokens, int64_t heads, int64_t dim)
      : out(like.alike("out", outputs.out, 3, "[tokens, heads, v_dim]")) {
    out.require_floats().require_rows().require_shape({tokens, heads, dim});
    out.require_device(like.device(), like.name()).require_distinct_elements();
    if (!outputs.lse) return;
    lse = like.alike("lse", *outputs.lse, 2, "[tokens, heads]");
    lse->require_float32()
        .require_shape({tokens, heads})
        .require_device(like.device(), like.name());
    lse->require_distinct_elements().require_apart_from(out);
  }

  /// The output may take the place of `source`, since each of its rows is read before that row is
  /// written.
  void require_apart_from(const Argument& source, const Reads& reads) const {
    if (!out.is_slice_of(source)) out.require_apart_from(source);
    reads.require_apart_from(out);
    if (lse) reads.require_apart_from(lse->require_apart_from(source));
  }

  Result result() const { return {out.tokens(), out.dtype(), lse ? lse->tokens() : TokenArray{}}; }
};

int64_t check_bound(int64_t bound, const char* side) {
  require(bound >= -1, "window has a ", side, " bound of ", bound,
          ". Give a number of tokens, or -1 for no bound.");
  return bound == -1 ? Mask::kUnbounded : lesser(bound, Mask::kUnbounded);
}

int32_t check_count(int64_t tokens, const char* name) {
  require(tokens >= 0, name, " is ", tokens, ". Give a number of tokens, or 0 for none.");
  return static_cast<int32_t>(lesser<int64_t>(tokens, kMaxLength));
}

Mask check_mask(const PlanOptions& options) {
  const int64_t right = check_bound(options.window.right, "right");
  Mask mask{.left = check_bound(options.window.left, "left"),
            .right = options.causal ? 0 : right,
            .chunk = check_count(options.attention_chunk, "attention_chunk"),
            .sinks = check_count(options.sink_tokens, "sink_tokens")};
  if (!mask.hides_early_keys()) mask.sinks = 0;
  return mask;
}

Form form_of(const Layer& layer, bool has_packed_caches) {
  return {layer.q.sequence_tokens(), has_packed_caches, layer.caches.k.size(1) == 0};
}

void check_workspace(const Buffer& workspace, const Argument& q, const Written& written,
                     const Reads& reads) {
  // As bytes, in rows short enough to be sizes.
  constexpr int64_t kRow = int64_t{1} << 30;
  const auto* data = static_cast<const std::byte*>(workspace.data);
  const auto bytes = static_cast<int64_t>(workspace.bytes);
  for (const View& part :
       {View::contiguous(data, DType::boolean, {bytes / kRow, kRow}),
        View::contiguous(data + bytes / kRow * kRow, DType::boolean, {1, bytes % kRow})}) {
    const Argument used("workspace", part, 2, "");
    reads.require_apart_from(used.require_apart_from(q).require_apart_from(written.out));
    if (written.lse) used.require_apart_from(*written.lse);
  }
}

}  // namespace

Purpose check_plan(const Inputs& inputs, const Batch& batch, const PlanOptions& options) {
  const Layer layer(inputs, batch.cu_seqlens_k.has_value());
  require(options.num_splits >= 0 && options.num_splits <= kMaxSplits, "num_splits is ",
          options.num_splits, ". Give 1 to ", kMaxSplits, ", or 0 to let the planner choose.");
  require(options.num_splits == 0 || !options.batch_invariant, "num_splits is ", options.num_splits,
          ", but with batch_invariant the cuts are at fixed positions. Leave num_splits at 0.");
  require(options.sm_margin >= 0, "sm_margin is ", options.sm_margin,
          ". Give the number of SMs to leave free, or 0.");
  Shape shape = layer.shape;
  // The default is to pack, which never loses, since rows are gathered either way.
  if (!options.pack_gqa.value_or(true)) {
    shape.repeats = shape.group();
    shape.kv_heads = shape.q_heads;
  }
  return {.settings = {.shape = shape,
                       .mask = check_mask(options),
                       .share = options.share,
                       .batch_invariant = options.batch_invariant,
                       .forced_splits = options.num_splits},
          .form = form_of(layer, batch.cu_seqlens_k.has_value()),
          .device = layer.q.device(),
          .q_tokens = layer.q.size(0)};
}

Run check_run(const Inputs& inputs, const Outputs& outputs, const RunOptions& options,
              const Purpose& purpose, std::optional<int64_t> requests,
              const std::optional<Buffer>& workspace) {
  const Shape& shape = purpose.settings.shape;
  const Layer layer(inputs, purpose.form.has_packed_caches);
  const auto& [q, caches, rope, given] = layer;
  layer.require_plan_for(shape, purpose.device);
  require(form_of(layer, purpose.form.has_packed_caches) == purpose.form,
          "q and k_cache have shapes ", q.dims(), " and ", caches.k.dims(),
          ", but the plan is for others. Make a plan for these arrays.");
  const Written written(outputs, q, q.size(0), shape.q_heads, shape.v_dim);
  require<TypeError>(
      written.out.dtype() == shape.out_dtype() || written.out.dtype() == DType::float32,
      "out has dtype ", written.out.dtype(), ", but q has ", q.dtype(), ". Give it ",
      shape.out_dtype(), " or float32.");

  Run run{layer.problem(shape), std::nullopt};
  run.problem.result = written.result();
  Reads reads;
  check_scoring(options, layer, requests, run.problem, reads);
  if (inputs.appended) {
    run.append = check_appended(*inputs.appended, options, layer, run.problem, reads);
    if (run.append->rotation.pairs > 0) {
      const Argument rotated = q.alike("rotated_q", *inputs.appended->rotated_q, 3, "");
      // Like q, it may be the output too.
      if (!written.out.is_slice_of(rotated)) reads.add(rotated);
    }
    run.append->rows *= purpose.settings.mask.parts();
  }
  reads.add(caches.k);
  reads.add(caches.v);
  if (rope) {
    reads.add(rope->q);
    reads.add(rope->k);
  }
  written.require_apart_from(q, reads);
  if (workspace) check_workspace(*workspace, q, written, reads);
  return run;
}

MergeProblem check_merge(const View& outs_view, const View& lses_view, const Outputs& outputs) {
  const Argument outs("outs", outs_view, 4, "[parts, tokens, heads, dim]");
  const Argument lses("lses", lses_view, 3, "[parts, tokens, heads]");
  outs.require_floats().require_rows();
  require(outs.size(3) > 0, "outs has shape ", outs.dims(), ", but needs a dim of at least 1.");
  lses.require_float32()
      .require_device(outs.device(), outs.name())
      .require_shape({outs.size(0), outs.size(1), outs.size(2)});
  const Written written(outputs, outs, outs.size(1), outs.size(2), outs.size(3));
  Reads reads;
  reads.add(lses);
  written.require_apart_from(outs, reads);
  return {.outs = outs.pages(),
          .lses = lses.pages(),
          .outs_dtype = outs.dtype(),
          .result = written.result(),
          .parts = outs.size(0),
          .tokens = outs.size(1),
          .heads = outs.size(2),
          .dim = static_cast<int32_t>(outs.size(3))};
}

}  // namespace trunkline::api
