#include "trunkline/backward.h"

#include <vector>

#include "api/batch.h"
#include "api/scoring.h"
#include "core/require.h"
#include "cpu/backend.h"
#include "cuda/backend.h"
#include "plan/host_executor.h"
#include "plan/sequences.h"

namespace trunkline {
namespace {

using api::Argument;

void refuse_what_has_no_gradient(const Inputs& inputs, const Batch& batch,
                                 const RunOptions& options) {
  const auto refuse = [](bool is_given, const char* name, const char* remedy) {
    require(!is_given, name, " is given, but the backward pass does not take it. ", remedy);
  };
  const char* multiply = "Multiply the array itself.";
  refuse(batch.block_table.rank > 0, "block_table", "Gather the pages into packed K and V.");
  refuse(batch.batch_index.has_value(), "batch_index", "Pass k[batch_index] and v[batch_index].");
  refuse(inputs.rope.has_value(), "q_rope", "Join the parts of q and of k.");
  refuse(inputs.appended.has_value(), "appended", "Pass K and V with those tokens in them.");
  refuse(options.tree_mask.has_value(), "tree_mask", "Attend to each branch, and merge.");
  refuse(!api::is_one(options.q_scale), "q_scale", multiply);
  refuse(!api::is_one(options.k_scale), "k_scale", multiply);
  refuse(!api::is_one(options.v_scale), "v_scale", multiply);
}

BackwardProblem::Tokens count_tokens(const Argument& array) {
  require(array.size(0) <= kMaxLength, array.name(), " has ", array.size(0),
          " tokens in all, over the backward pass's limit of ", kMaxLength, ". Split the batch.");
  return {static_cast<int32_t>(array.size(0)),
          static_cast<int32_t>(array.sequence_tokens().value_or(array.size(0)))};
}

BackwardProblem check_arrays(const Inputs& inputs, const Upstream& upstream,
                             const Gradients& gradients, const RunOptions& options,
                             const api::Purpose& purpose, int64_t requests) {
  const api::Layer layer(inputs, purpose.form.has_packed_caches);
  const Shape& shape = layer.shape;
  require(greater(shape.qk_dim, shape.v_dim) <= kMaxSeparateDim, "k_cache and v_cache have head ",
          "dims ", shape.qk_dim, " and ", shape.v_dim, ", but the backward pass takes at most ",
          kMaxSeparateDim, ". Expand a latent into its heads.");
  api::Reads reads;
  Problem forward;
  api::check_scoring(options, layer, requests, forward, reads);

  const char* vectors = "[tokens, heads, dim]";
  const Argument& q = reads.add(layer.q);
  const Argument& k = reads.add(Argument::of_tokens("k_cache", inputs.k_cache, 3, vectors));
  const Argument& v = reads.add(Argument::of_tokens("v_cache", inputs.v_cache, 3, vectors));
  q.require_dtype_of(k.require_floats());
  const auto like = [&](const Argument& input, const char* name, const View& view, int64_t dim) {
    const Argument array = input.alike(name, view, 3, vectors);
    array.require_dtype_of(input).require_device(input.device(), input.name());
    return array.require_shape({input.size(0), input.size(1), dim}).require_rows();
  };
  const auto read_scalars = [&](const char* name, const View& view) {
    const Argument& array = reads.add(q.alike(name, view, 2, "[tokens, heads]"));
    array.require_float32().require_device(q.device(), q.name());
    return array.require_shape({q.size(0), q.size(1)}).tokens();
  };
  // Each joins the reads, so that the later ones stay apart from it too.
  const auto written = [&](const Argument& array) {
    reads.require_apart_from(array.require_distinct_elements());
    return reads.add(array).tokens();
  };
  const auto written_for_sinks = [&](const View& view) {
    require(options.sink_logits.has_value(),
            "d_sink_logits is given, but sink_logits is not. Pass both, or only the latter.");
    const Argument array("d_sink_logits", view, 1, "[q_heads]");
    array.require_dtype_of({"sink_logits", *options.sink_logits, 1, ""});
    return written(array.require_device(q.device(), q.name()).require_shape({shape.q_heads}));
  };
  return {.shape = shape,
          .mask = purpose.settings.mask,
          .scoring = forward.scoring,
          .ending = forward.ending,
          .q_tokens = count_tokens(q),
          .k_tokens = count_tokens(k),
          .q = q.tokens(),
          .k = k.tokens(),
          .v = v.tokens(),
          .out = reads.add(like(q, "out", upstream.out, shape.v_dim)).tokens(),
          .lse = read_scalars("lse", upstream.lse),
          .d_out = reads.add(like(q, "d_out", upstream.d_out, shape.v_dim)).tokens(),
          .d_lse = upstream.d_lse ? read_scalars("d_lse", *upstream.d_lse) : TokenArray{},
          .d_q = written(like(q, "d_q", gradients.d_q, shape.qk_dim)),
          .d_k = written(like(k, "d_k", gradients.d_k, shape.qk_dim)),
          .d_v = written(like(v, "d_v", gradients.d_v, shape.v_dim)),
          .d_sink_logits =
              gradients.d_sink_logits ? written_for_sinks(*gradients.d_sink_logits) : TokenArray{}};
}

/// Throws for a bad value.
std::vector<Sequence> read_on_host(const plan::BatchArrays& batch, const plan::Settings& settings) {
  plan::HostExecutor exec;
  const plan::Requests requests = plan::read_requests(exec, batch, settings);
  plan::refuse(requests.fault, settings.shape);
  std::vector<Sequence> sequences(requests.given);
  for (int32_t i = 0; i < requests.given; ++i) sequences[i] = plan::sequence_of(requests[i], batch);
  return sequences;
}

}  // namespace

void attention_backward(const Inputs& inputs, const Batch& batch, const Upstream& upstream,
                        const Gradients& gradients, const PlanOptions& plan_options,
                        const RunOptions& run_options, const BackwardOptions& options,
                        Stream stream) {
  refuse_what_has_no_gradient(inputs, batch, run_options);
  const api::Purpose purpose = api::check_plan(inputs, batch, plan_options);
  const plan::BatchArrays arrays = api::check_batch(batch, purpose);
  BackwardProblem problem =
      check_arrays(inputs, upstream, gradients, run_options, purpose, arrays.size);
  problem.deterministic = options.deterministic;
  const int64_t tokens = api::count_query_tokens(arrays, problem.shape).value_or(purpose.q_tokens);
  // As for a plan with a capacity, q may be padded past the end of its offsets.
  require(batch.cu_seqlens_q ? tokens <= purpose.q_tokens : tokens == purpose.q_tokens, "q has ",
          purpose.q_tokens, " tokens, but the other arguments give ", tokens,
          ". Pass those of the forward call.");

  std::vector<Sequence> sequences;
  if (arrays.is_on_host()) sequences = read_on_host(arrays, purpose.settings);
  if (purpose.device.is_cpu()) return cpu::backward(problem, sequences);
  cuda::backward(purpose.device.index, problem, arrays, stream);
}

}  // namespace trunkline
