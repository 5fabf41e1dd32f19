#include "groups.h"

#include <string>

#include "options.h"

namespace trunkline::python {
namespace {

// The C++ API cannot be given half a feature, and so has no check for one.

struct Named {
  const char* name;
  nb::handle value;
};

void require_for(Named given, Named needed) {
  if (given.value.is_none() || !needed.value.is_none()) return;
  throw std::invalid_argument(std::string(needed.name) + " is None, but " + given.name +
                              " is given. Pass both or neither.");
}

void require_together(Named first, Named second) {
  require_for(first, second);
  require_for(second, first);
}

std::optional<Inputs::Appended> read_appended(nb::handle group, Loans& loans) {
  if (group.is_none()) return std::nullopt;
  const auto arrays = nb::borrow<nb::tuple>(group);
  const auto rotary_values = nb::borrow<nb::tuple>(arrays[3]);
  const std::optional<Rotary> rotary = read_rotary(rotary_values, loans);
  const Named k{"k", arrays[0]};
  require_together(k, {"v", arrays[1]});
  require_for({"k_rope", arrays[2]}, k);
  require_for({"rotary_cos", rotary_values[0]}, k);
  return Inputs::Appended{.k = loans.borrow("k", arrays[0]),
                          .v = loans.borrow("v", arrays[1]),
                          .k_rope = loans.borrow_optional("k_rope", arrays[2]),
                          .rotary = rotary,
                          .rotated_q = loans.borrow_optional("out", arrays[4], Access::write)};
}

}  // namespace

std::optional<Rotary> read_rotary(const nb::tuple& values, Loans& loans) {
  const Named cos{"rotary_cos", values[0]};
  require_together(cos, {"rotary_sin", values[1]});
  require_for({"positions", values[3]}, cos);
  if (cos.value.is_none()) return std::nullopt;
  return Rotary{.cos = loans.borrow("rotary_cos", values[0]),
                .sin = loans.borrow("rotary_sin", values[1]),
                .interleaved = read_flag("rotary_interleaved", values[2]),
                .positions = loans.borrow_optional("positions", values[3])};
}

NewTokens read_new_tokens(const nb::tuple& arrays, const nb::tuple& scales, const nb::tuple& rotary,
                          Loans& loans) {
  return {.k = loans.borrow("k", arrays[0]),
          .v = loans.borrow("v", arrays[1]),
          .options = {.k_scale = read_scale("k_scale", scales[0], loans),
                      .v_scale = read_scale("v_scale", scales[1], loans),
                      .rotary = read_rotary(rotary, loans)}};
}

Inputs read_inputs(const nb::tuple& arrays, Loans& loans) {
  const nb::handle appended = arrays[5];
  const Access caches = appended.is_none() ? Access::read : Access::write;
  Inputs inputs{.q = loans.borrow("q", arrays[0]),
                .k_cache = loans.borrow("k_cache", arrays[1], caches),
                .v_cache = loans.borrow("v_cache", arrays[2], caches),
                .appended = read_appended(appended, loans)};
  require_together({"q_rope", arrays[3]}, {"k_rope_cache", arrays[4]});
  if (!arrays[3].is_none()) {
    inputs.rope = {loans.borrow("q_rope", arrays[3]),
                   loans.borrow("k_rope_cache", arrays[4], caches)};
  }
  return inputs;
}

Batch read_batch(const nb::tuple& arrays, Loans& loans) {
  const auto array = [&](const char* name, size_t index) -> std::optional<View> {
    return loans.borrow_optional(name, arrays[index]);
  };
  return {.block_table = array("block_table", 0).value_or(View{}),
          .seq_lens = array("seq_lens", 1).value_or(View{}),
          .cu_seqlens_q = array("cu_seqlens_q", 2),
          .page_indptr = array("page_indptr", 3),
          .cu_seqlens_k = array("cu_seqlens_k", 4),
          .seqused_q = array("seqused_q", 5),
          .left_pad = array("left_pad", 6),
          .batch_index = array("batch_index", 7)};
}

Outputs read_outputs(const nb::tuple& arrays, Loans& loans) {
  return {.out = loans.borrow("out", arrays[0], Access::write),
          .lse = loans.borrow_optional("lse", arrays[1], Access::write)};
}

}  // namespace trunkline::python
