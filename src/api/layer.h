// One layer's q and caches, checked against each other.
#pragma once

#include <optional>

#include "api/argument.h"
#include "trunkline/trunkline.h"

namespace trunkline::api {

struct Caches {
  Argument k;
  Argument v;

  /// Packed caches count as one page.
  Caches(const View& k_cache, const View& v_cache, bool are_packed = false);
};

struct Layer {
  struct Rope {
    Argument q;
    Argument k;
  };

  Argument q;
  Caches caches;
  std::optional<Rope> rope;
  Shape shape;

  Layer(const Inputs& inputs, bool has_packed_caches);

  /// Throws unless a plan for `planned` can run it.
  void require_plan_for(const Shape& planned, Device device) const;

  /// Without its result and scoring.
  Problem problem(const Shape& planned) const;
};

}  // namespace trunkline::api
