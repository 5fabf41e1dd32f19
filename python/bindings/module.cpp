// trunkline._core: the C++ API, argument for argument. The package is its public face.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <optional>
#include <utility>
#include <vector>

#include "array.h"
#include "groups.h"
#include "options.h"
#include "paged_cache.h"
#include "records.h"
#include "sequence_cache.h"
#include "trunkline/backward.h"
#include "trunkline/trunkline.h"
#include "without_gil.h"

namespace trunkline::python {
namespace {

using namespace nb::literals;

struct PlanAndWorkspace {
  std::optional<BorrowedBuffer> workspace;
  Plan plan;
};

template <auto kQuestion>
auto ask(const PlanAndWorkspace& self, std::uintptr_t stream) {
  const WithoutGil released;
  return (self.plan.*kQuestion)(as_stream(stream));
}

/// For NumPy to read as a table of int64.
template <class Record>
nb::bytes as_bytes(const std::vector<Record>& records) {
  return nb::bytes(records.data(), records.size() * sizeof(Record));
}

void bind_plan(nb::module_& module) {
  nb::class_<PlanAndWorkspace>(module, "Plan")
      .def("__init__",
           [](PlanAndWorkspace* self, const nb::tuple& inputs, const nb::tuple& batch,
              const nb::tuple& options, std::uintptr_t stream) {
             Loans loans;
             const Inputs in = read_inputs(inputs, loans);
             const Batch requests = read_batch(batch, loans);
             BorrowedPlanOptions chosen(options);
             const WithoutGil released;
             Plan plan(in, requests, chosen.options, as_stream(stream));
             new (self) PlanAndWorkspace{std::move(chosen.workspace), std::move(plan)};
           })
      .def("update",
           [](PlanAndWorkspace& self, const nb::tuple& batch, std::uintptr_t stream) {
             Loans loans;
             const Batch requests = read_batch(batch, loans);
             const WithoutGil released;
             self.plan.update(requests, as_stream(stream));
           })
      .def("run",
           [](PlanAndWorkspace& self, const nb::tuple& inputs, const nb::tuple& outputs,
              const nb::tuple& run_options, std::uintptr_t stream) {
             Loans loans;
             const Inputs in = read_inputs(inputs, loans);
             const Outputs out = read_outputs(outputs, loans);
             const RunOptions options = read_run_options(run_options, loans);
             const WithoutGil released;
             self.plan.run(in, out, options, as_stream(stream));
           })
      .def("check", &ask<&Plan::check>)
      .def("stats", &ask<&Plan::stats>)
      .def("describe", &ask<&Plan::describe>)
      .def("ranges", [](const PlanAndWorkspace& self) {
        const PlanRanges list = [&] {
          const WithoutGil released;
          return self.plan.ranges();
        }();
        return nb::make_tuple(as_bytes(list.rows), as_bytes(list.ranges), as_bytes(list.slots));
      });
}

void bind_attention(nb::module_& module) {
  module.def("workspace_bytes",
             [](const nb::tuple& inputs, const nb::tuple& batch, const nb::tuple& options) {
               Loans loans;
               const Inputs in = read_inputs(inputs, loans);
               const Batch requests = read_batch(batch, loans);
               return workspace_bytes(in, requests, BorrowedPlanOptions(options).options);
             });

  module.def("paged_attention", [](const nb::tuple& inputs, const nb::tuple& batch,
                                   const nb::tuple& outputs, const nb::tuple& plan_options,
                                   const nb::tuple& run_options, std::uintptr_t stream) {
    Loans loans;
    const Inputs in = read_inputs(inputs, loans);
    const Batch requests = read_batch(batch, loans);
    const Outputs out = read_outputs(outputs, loans);
    const BorrowedPlanOptions chosen(plan_options);
    const RunOptions options = read_run_options(run_options, loans);
    const WithoutGil released;
    paged_attention(in, requests, out, chosen.options, options, as_stream(stream));
  });
}

void bind_backward(nb::module_& module) {
  module.def("attention_backward", [](const nb::tuple& inputs, const nb::tuple& batch,
                                      const nb::tuple& upstream, const nb::tuple& gradients,
                                      const nb::tuple& plan_options, const nb::tuple& run_options,
                                      nb::handle deterministic, std::uintptr_t stream) {
    Loans loans;
    const Inputs in = read_inputs(inputs, loans);
    const Batch requests = read_batch(batch, loans);
    const Upstream given{loans.borrow("out", upstream[0]), loans.borrow("lse", upstream[1]),
                         loans.borrow("d_out", upstream[2]),
                         loans.borrow_optional("d_lse", upstream[3])};
    const Gradients wanted{loans.borrow("d_q", gradients[0], Access::write),
                           loans.borrow("d_k", gradients[1], Access::write),
                           loans.borrow("d_v", gradients[2], Access::write),
                           loans.borrow_optional("d_sink_logits", gradients[3], Access::write)};
    const BorrowedPlanOptions chosen(plan_options);
    const RunOptions options = read_run_options(run_options, loans);
    const BackwardOptions order{read_flag("deterministic", deterministic)};
    const WithoutGil released;
    attention_backward(in, requests, given, wanted, chosen.options, options, order,
                       as_stream(stream));
  });
}

void bind_operations(nb::module_& module) {
  module.def("merge", [](const nb::tuple& parts, const nb::tuple& outputs, std::uintptr_t stream) {
    Loans loans;
    const View outs = loans.borrow("outs", parts[0]);
    const View lses = loans.borrow("lses", parts[1]);
    const Outputs out = read_outputs(outputs, loans);
    const WithoutGil released;
    merge(outs, lses, out, as_stream(stream));
  });

  module.def("append", [](const nb::tuple& arrays, const nb::tuple& scales, const nb::tuple& rotary,
                          std::uintptr_t stream) {
    Loans loans;
    const NewTokens added = read_new_tokens(arrays, scales, rotary, loans);
    const MutableView k_cache = loans.borrow("k_cache", arrays[2], Access::write);
    const MutableView v_cache = loans.borrow("v_cache", arrays[3], Access::write);
    const View slots = loans.borrow("slots", arrays[4]);
    const WithoutGil released;
    append(added.k, added.v, k_cache, v_cache, slots, added.options, as_stream(stream));
  });

  module.def("rotate", [](const nb::tuple& arrays, const nb::tuple& values, std::uintptr_t stream) {
    Loans loans;
    const View x = loans.borrow("x", arrays[0]);
    const MutableView out = loans.borrow("out", arrays[1], Access::write);
    const std::optional<Rotary> rotary = read_rotary(values, loans);
    if (!rotary) throw TypeError("rotary_cos is None. Pass the tables of cosines and sines.");
    const WithoutGil released;
    rotate(x, *rotary, out, as_stream(stream));
  });
}

void bind_machine(nb::module_& module) {
  module.def("info", &info, "The devices, instruction set and threads in use.");
  module.def(
      "set_num_threads",
      [](nb::handle threads) { set_num_threads(read_integer("threads", threads)); },
      "threads"_a.none(),
      "Limits the threads of CPU calls. 0 follows OMP_NUM_THREADS and PyTorch.");
  module.def(
      "set_isa", [](nb::handle isa) { set_isa(read_name("isa", isa, "a name from info().isas")); },
      "isa"_a.none(), "Chooses one of info().isas for new plans. None restores the default.");
  module.def(
      "set_gpu_kernel",
      [](nb::handle kernel) {
        set_gpu_kernel(read_name("kernel", kernel, "'sm80', 'sm90' or None"));
      },
      "kernel"_a.none(),
      "'sm80' makes new plans use that kernel on Hopper too. None restores the default.");

  module.def("measure_read_bytes_per_second",
             [](const nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>& memory) {
               return measure_read_bytes_per_second(memory.data(), memory.nbytes());
             });
  module.def("measure_flops_per_second",
             [](std::string_view dtype) { return measure_flops_per_second(dtype_named(dtype)); });
}

}  // namespace
}  // namespace trunkline::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param): the macro's
  namespace python = trunkline::python;
  nanobind::register_exception_translator([](const std::exception_ptr& error, void*) {
    try {
      std::rethrow_exception(error);
    } catch (const trunkline::TypeError& type_error) {
      PyErr_SetString(PyExc_TypeError, type_error.what());
    }
  });
  // PyTorch's caches can hold a plan's handle, and so the plan, past the interpreter's exit.
  nanobind::set_leak_warnings(false);
  module.attr("__version__") = TL_VERSION;
  python::bind_arrays(module);
  python::bind_records(module);
  python::bind_plan(module);
  python::bind_attention(module);
  python::bind_backward(module);
  python::bind_operations(module);
  python::bind_paged_cache(module);
  python::bind_sequence_cache(module);
  python::bind_machine(module);
}
