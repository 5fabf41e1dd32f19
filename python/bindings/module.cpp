// trunkline._core: the C++ API, argument for argument. trunkline/_attention.py is its public face.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <unistd.h>

#include <optional>
#include <utility>

#include "array.h"
#include "options.h"
#include "records.h"
#include "trunkline/trunkline.h"

namespace trunkline::python {
namespace {

using namespace nb::literals;
using Access = Borrowed::Access;

/// Python ends a daemon thread that asks for the GIL after shutdown by unwinding its stack. Through
/// a destructor, as in nanobind's guard, that aborts the process; so the thread waits for the exit.
class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) pause();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

// Arrays come in groups, as tuples, which mirror the structs of the C++ API.

std::optional<Borrowed> borrow_optional(const char* name, nb::handle source, Access access) {
  if (source.is_none()) return std::nullopt;
  return Borrowed(name, source, access);
}

struct BorrowedInputs {
  Borrowed q, k_cache, v_cache;
  std::optional<Borrowed> q_rope, k_rope_cache;

  explicit BorrowedInputs(const nb::tuple& arrays)
      : q("q", arrays[0]),
        k_cache("k_cache", arrays[1]),
        v_cache("v_cache", arrays[2]),
        q_rope(borrow_optional("q_rope", arrays[3], Access::read)),
        k_rope_cache(borrow_optional("k_rope_cache", arrays[4], Access::read)) {
    // The C++ API has no way to give just one, and so no check for it.
    if (q_rope.has_value() != k_rope_cache.has_value()) {
      throw std::invalid_argument(
          q_rope ? "k_rope_cache is None, but q_rope is given. Pass both or neither."
                 : "q_rope is None, but k_rope_cache is given. Pass both or neither.");
    }
  }

  Inputs views() const {
    Inputs inputs{q.view(), k_cache.view(), v_cache.view()};
    if (q_rope && k_rope_cache) inputs.rope = {q_rope->view(), k_rope_cache->view()};
    return inputs;
  }
};

struct BorrowedBatch {
  Borrowed block_table, seq_lens;
  std::optional<Borrowed> cu_seqlens_q, page_indptr;

  explicit BorrowedBatch(const nb::tuple& arrays)
      : block_table("block_table", arrays[0]),
        seq_lens("seq_lens", arrays[1]),
        cu_seqlens_q(borrow_optional("cu_seqlens_q", arrays[2], Access::read)),
        page_indptr(borrow_optional("page_indptr", arrays[3], Access::read)) {}

  Batch views() const {
    Batch batch{block_table.view(), seq_lens.view()};
    if (cu_seqlens_q) batch.cu_seqlens_q = cu_seqlens_q->view();
    if (page_indptr) batch.page_indptr = page_indptr->view();
    return batch;
  }
};

struct BorrowedOutputs {
  Borrowed out;
  std::optional<Borrowed> lse;

  explicit BorrowedOutputs(const nb::tuple& arrays)
      : out("out", arrays[0], Access::write),
        lse(borrow_optional("lse", arrays[1], Access::write)) {}

  Outputs views() const {
    Outputs outputs{out.view()};
    if (lse) outputs.lse = lse->view();
    return outputs;
  }
};

struct PlanAndWorkspace {
  std::optional<BorrowedBuffer> workspace;
  Plan plan;
};

// NOLINTNEXTLINE(performance-no-int-to-ptr): that is how Python libraries hand streams around
Stream as_stream(std::uintptr_t handle) { return reinterpret_cast<Stream>(handle); }

template <auto kQuestion>
auto ask(const PlanAndWorkspace& self, std::uintptr_t stream) {
  const WithoutGil released;
  return (self.plan.*kQuestion)(as_stream(stream));
}

void bind_plan(nb::module_& module) {
  nb::class_<PlanAndWorkspace>(module, "Plan")
      .def("__init__",
           [](PlanAndWorkspace* self, const nb::tuple& inputs, const nb::tuple& batch,
              const nb::tuple& options, std::uintptr_t stream) {
             const BorrowedInputs in(inputs);
             const BorrowedBatch requests(batch);
             BorrowedPlanOptions chosen(options);
             const WithoutGil released;
             Plan plan(in.views(), requests.views(), chosen.options, as_stream(stream));
             new (self) PlanAndWorkspace{std::move(chosen.workspace), std::move(plan)};
           })
      .def("update",
           [](PlanAndWorkspace& self, const nb::tuple& batch, std::uintptr_t stream) {
             const BorrowedBatch requests(batch);
             const WithoutGil released;
             self.plan.update(requests.views(), as_stream(stream));
           })
      .def("run",
           [](PlanAndWorkspace& self, const nb::tuple& inputs, const nb::tuple& outputs,
              const nb::tuple& run_options, std::uintptr_t stream) {
             const BorrowedInputs in(inputs);
             const BorrowedOutputs out(outputs);
             const RunOptions options = read_run_options(run_options);
             const WithoutGil released;
             self.plan.run(in.views(), out.views(), options, as_stream(stream));
           })
      .def("check", &ask<&Plan::check>)
      .def("stats", &ask<&Plan::stats>)
      .def("describe", &ask<&Plan::describe>);
}

void bind_calls(nb::module_& module) {
  module.def("workspace_bytes",
             [](const nb::tuple& inputs, const nb::tuple& batch, const nb::tuple& options) {
               return workspace_bytes(BorrowedInputs(inputs).views(), BorrowedBatch(batch).views(),
                                      BorrowedPlanOptions(options).options);
             });

  module.def("paged_attention", [](const nb::tuple& inputs, const nb::tuple& batch,
                                   const nb::tuple& outputs, const nb::tuple& plan_options,
                                   const nb::tuple& run_options, std::uintptr_t stream) {
    const BorrowedInputs in(inputs);
    const BorrowedBatch requests(batch);
    const BorrowedOutputs out(outputs);
    const BorrowedPlanOptions chosen(plan_options);
    const RunOptions options = read_run_options(run_options);
    const WithoutGil released;
    paged_attention(in.views(), requests.views(), out.views(), chosen.options, options,
                    as_stream(stream));
  });

  module.def("merge", [](const nb::tuple& parts, const nb::tuple& outputs, std::uintptr_t stream) {
    const Borrowed outs("outs", parts[0]);
    const Borrowed lses("lses", parts[1]);
    const BorrowedOutputs out(outputs);
    const WithoutGil released;
    merge(outs.view(), lses.view(), out.views(), as_stream(stream));
  });

  module.def("append", [](const nb::tuple& arrays, std::uintptr_t stream) {
    const Borrowed k("k", arrays[0]);
    const Borrowed v("v", arrays[1]);
    const Borrowed k_cache("k_cache", arrays[2], Access::write);
    const Borrowed v_cache("v_cache", arrays[3], Access::write);
    const Borrowed slots("slots", arrays[4]);
    const WithoutGil released;
    append(k.view(), v.view(), k_cache.view(), v_cache.view(), slots.view(), as_stream(stream));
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
  python::bind_calls(module);
  python::bind_machine(module);
}
