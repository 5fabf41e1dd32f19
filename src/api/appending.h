// The checks of the calls that write new tokens.
#pragma once

#include "api/scoring.h"
#include "core/append.h"

namespace trunkline::api {

AppendProblem check_append(const View& k, const View& v, const MutableView& k_cache,
                           const MutableView& v_cache, const View& slots,
                           const AppendOptions& options);

AppendProblem check_rotate(const View& x, const Rotary& rotary, const MutableView& out);

/// For a run, whose `problem` it points at the turned q. `work` is left for the plan to fill in.
AppendProblem check_appended(const Inputs::Appended& appended, const RunOptions& options,
                             const Layer& layer, Problem& problem, Reads& reads);

/// For slots and positions on the host.
void check_places(const AppendProblem& problem);

}  // namespace trunkline::api
