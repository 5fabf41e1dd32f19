#include "api/scoring.h"

#include <cmath>
#include <utility>

#include "core/require.h"

namespace trunkline::api {
namespace {

constexpr double kMaxFloat = 1e38;

Factors check_factors(const char* name, View view, const Broadcast& to, Reads& reads) {
  require(view.rank >= 0 && view.rank <= 2, name, " has ", view.rank,
          " dimensions, but needs at most 2: [batch, heads].");
  const View given = view;
  view = with_leading_axes(view, 2);
  const Argument& array = reads.add({name, view, 2, "[batch, heads]"});
  array.require_float32().require_device(to.device, "k_cache");
  const int64_t requests = to.requests.value_or(array.size(0));
  require((array.size(0) == 1 || array.size(0) == requests) &&
              (array.size(1) == 1 || array.size(1) == to.heads),
          name, " has shape ", Dims{given.shape.data(), given.rank},
          ", which does not broadcast to [", requests, ", ", to.heads,
          "]. Give one number for all, for each head, or for each request and head.");
  return {.requests = array.size(0) == 1 ? INT32_MAX : static_cast<int32_t>(array.size(0)),
          .data = static_cast<const float*>(view.data),
          .request_stride = array.stride(0),
          .head_stride = array.stride(1)};
}

/// Takes the constant scales into the unit too, so that they cost nothing per score.
void choose_unit(const RunOptions& options, int32_t qk_dim, Scoring& scoring) {
  const double given = options.scale.value_or(1 / std::sqrt(qk_dim));
  require(std::abs(given) < kMaxFloat, "scale is ", given, ". Give a finite float32 value.");
  const double scale = given * std::exchange(scoring.q_scale.constant, 1) *
                       std::exchange(scoring.k_scale.constant, 1);
  require(std::abs(scale) < kMaxFloat, "scale times q_scale and k_scale is ", scale,
          ". Give values whose product is a finite float32.");
  const double cap = options.softcap;
  require(cap == 0 || (cap >= 1e-12 && cap <= 1e12), "softcap is ", cap,
          ". Give a value from 1e-12 to 1e12, or 0 for no cap.");

  scoring.is_capped = cap > 0;
  const double unit = scoring.is_capped ? cap : scale > 1e-20 ? scale : 1;
  scoring.prescale = static_cast<float>(scale / unit);
  scoring.inverse_unit = static_cast<float>(1 / unit);
  scoring.unit = {static_cast<float>(unit / std::log(2.0)), static_cast<float>(unit)};
}

[[noreturn]] void refuse_tree(int64_t width, int64_t queries) {
  fail("tree_mask has ", width, " columns, but a request has ", queries,
       " query tokens. Give it a column for each query token of the longest request.");
}

void check_tree(const View& view, const Argument& q, Scoring& scoring, Reads& reads) {
  const Argument& tree = reads.add(q.alike("tree_mask", view, 2, "[tokens, queries of a request]"));
  require<TypeError>(tree.dtype() == DType::boolean, "tree_mask has dtype ", tree.dtype(),
                     ". Convert it to bool.");
  tree.require_device(q.device(), "k_cache")
      .require_rows()
      .require_shape({q.size(0), tree.size(1)});
  const int64_t queries = q.sequence_tokens().value_or(1);
  if (tree.size(1) < queries && q.size(0) > 0) refuse_tree(tree.size(1), queries);
  scoring.tree = tree.tokens();
  scoring.tree_width = static_cast<int32_t>(tree.size(1));
}

void check_dropout(const Dropout& dropout, const Layer& layer, Problem& problem, Reads& reads) {
  const double p = dropout.probability;
  require(p >= 0 && p < 1, "dropout is ", p, ". Give a probability of at least 0 and below 1.");
  if (p == 0) return;
  Factors& v_scale = problem.ending.v_scale;
  require(layer.shape.kv_dtype != DType::float8_e4m3 && !layer.shape.latent && !v_scale.varies(),
          "dropout is ", p,
          ", but FP8, a latent and an array for v_scale are for inference. Leave it at 0, or pass "
          "separate K and V of 16 or 32 bits.");
  Dropper& dropper = problem.scoring.dropper;
  dropper = {.is_on = true,
             .threshold = static_cast<uint32_t>(std::lround(p * 0x10000)),
             .gain = static_cast<float>(1 / (1 - p))};
  v_scale.constant *= dropper.gain;
  if (const auto* key = std::get_if<Dropout::Key>(&dropout.key)) {
    dropper.seed = key->seed;
    dropper.offset = key->offset;
    return;
  }
  const Argument& key =
      reads.add({"dropout_key", std::get<View>(dropout.key), 1, "[seed, offset]"});
  require<TypeError>(key.dtype() == DType::int64, "dropout_key has dtype ", key.dtype(),
                     ". Convert it to int64.");
  const IndexArray stored =
      key.require_device(layer.q.device(), "k_cache").require_shape({2}).indices();
  dropper.stored = static_cast<const int64_t*>(stored.data);
  dropper.stored_stride = stored.row_stride;
}

}  // namespace

Factors check_scale(const char* name, const Scale& scale, const Broadcast& to, Reads& reads) {
  if (const View* array = std::get_if<View>(&scale)) return check_factors(name, *array, to, reads);
  const double value = std::get<double>(scale);
  require(std::abs(value) < kMaxFloat, name, " is ", value, ". Give a finite float32 value.");
  return {.constant = static_cast<float>(value)};
}

void check_scoring(const RunOptions& options, const Layer& layer, std::optional<int64_t> requests,
                   Problem& problem, Reads& reads) {
  const Shape& shape = layer.shape;
  const Device device = layer.q.device();
  const Broadcast by_kv_head{requests, shape.kv_heads, device};
  Scoring& scoring = problem.scoring;
  scoring.q_scale = check_scale("q_scale", options.q_scale, by_kv_head, reads);
  scoring.k_scale = check_scale("k_scale", options.k_scale, by_kv_head, reads);
  problem.ending.v_scale = check_scale("v_scale", options.v_scale, by_kv_head, reads);
  scoring.group = Divisor(shape.group());
  choose_unit(options, shape.qk_dim, scoring);

  if (options.alibi_slopes) {
    scoring.slopes = check_factors("alibi_slopes", *options.alibi_slopes,
                                   {requests, shape.q_heads, device}, reads);
    scoring.slopes.constant = 0;
  }
  if (options.tree_mask) check_tree(*options.tree_mask, layer.q, scoring, reads);
  check_dropout(options.dropout, layer, problem, reads);
  scoring.is_plain = !(scoring.has_factor() || scoring.is_capped || scoring.slopes.varies() ||
                       scoring.tree_width > 0 || scoring.dropper.is_on);

  if (options.sink_logits) {
    const Argument& sinks = reads.add({"sink_logits", *options.sink_logits, 1, "[q_heads]"});
    sinks.require_floats().require_device(device, "k_cache").require_shape({shape.q_heads});
    problem.ending.sink_logits = options.sink_logits->data;
    problem.ending.sink_stride = sinks.stride(0);
    problem.ending.sink_dtype = sinks.dtype();
  }
}

void check_tree_width(const Scoring& scoring, const Work& work) {
  int32_t queries = 0;
  for (int32_t i = 0; i < work.tally->rows; ++i)
    queries = greater(queries, work.rows[i].number + 1);
  if (queries > scoring.tree_width) refuse_tree(scoring.tree_width, queries);
}

}  // namespace trunkline::api
