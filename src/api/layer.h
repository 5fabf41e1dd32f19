// One layer's q and caches, checked against each other.
#pragma once

#include <optional>

#include "api/argument.h"
#include "trunkline/trunkline.h"

namespace trunkline::api {

struct Caches {
  Argument k;
  Argument v;

  Caches(const View& k_cache, const View& v_cache);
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

  explicit Layer(const Inputs& inputs);

  /// Throws unless a plan for `planned` can run it.
  void require_plan_for(const Shape& planned, Device device) const;

  /// Without its result and scale.
  Problem problem(const Shape& planned) const;
};

}  // namespace trunkline::api
