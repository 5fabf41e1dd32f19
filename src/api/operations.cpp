// The calls that need no plan.
#include "api/appending.h"
#include "api/checks.h"
#include "cpu/backend.h"
#include "cuda/backend.h"
#include "trunkline/trunkline.h"

namespace trunkline {
namespace {

void write_tokens(const AppendProblem& problem, Device device, Stream stream) {
  if (problem.tokens == 0 || problem.heads() == 0) return;
  if (!device.is_cpu()) return cuda::append(device.index, problem, stream);
  api::check_places(problem);
  cpu::append(problem);
}

}  // namespace

void merge(const View& outs, const View& lses, const Outputs& outputs, Stream stream) {
  const MergeProblem problem = api::check_merge(outs, lses, outputs);
  if (problem.tokens == 0 || problem.heads == 0) return;
  outs.device.is_cpu() ? cpu::merge(problem) : cuda::merge(outs.device.index, problem, stream);
}

void append(const View& k, const View& v, const MutableView& k_cache, const MutableView& v_cache,
            const View& slots, const AppendOptions& options, Stream stream) {
  write_tokens(api::check_append(k, v, k_cache, v_cache, slots, options), k.device, stream);
}

void rotate(const View& x, const Rotary& rotary, const MutableView& out, Stream stream) {
  write_tokens(api::check_rotate(x, rotary, out), x.device, stream);
}

}  // namespace trunkline
