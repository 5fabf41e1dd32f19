// trunkline._core: the C++ API, argument for argument. trunkline/_attention.py is its public face.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <algorithm>

#include "array.h"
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

  explicit BorrowedInputs(const nb::tuple& arrays)
      : q("q", arrays[0]), k_cache("k_cache", arrays[1]), v_cache("v_cache", arrays[2]) {}

  Inputs views() const { return {q.view(), k_cache.view(), v_cache.view()}; }
};

struct BorrowedBatch {
  Borrowed block_table, seq_lens;
  std::optional<Borrowed> cu_seqlens_q;

  explicit BorrowedBatch(const nb::tuple& arrays)
      : block_table("block_table", arrays[0]),
        seq_lens("seq_lens", arrays[1]),
        cu_seqlens_q(borrow_optional("cu_seqlens_q", arrays[2], Access::read)) {}

  Batch views() const {
    Batch batch{block_table.view(), seq_lens.view()};
    if (cu_seqlens_q) batch.cu_seqlens_q = cu_seqlens_q->view();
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

/// Where nanobind would print the whole signature, this names the one option that is wrong.
template <class T>
T read_option(const char* name, nb::handle value, const char* expected) {
  T option{};
  if (nb::try_cast(value, option)) return option;
  throw TypeError(name + std::string(" is ") + nb::repr(value).c_str() + ". Give " + expected +
                  ".");
}

bool read_flag(const char* name, nb::handle value) {
  // None would be false, though both flags default to true.
  if (value.is_none()) throw TypeError(name + std::string(" is None. Give True or False."));
  return static_cast<bool>(nb::bool_(value));
}

PlanOptions read_plan_options(const nb::tuple& options) {
  const char* two_bounds = "two integers (left, right), with -1 for no bound";
  const auto window = read_option<std::vector<std::int64_t>>("window", options[2], two_bounds);
  if (window.size() != 2) {
    throw std::invalid_argument(std::string("window is ") + nb::repr(options[2]).c_str() +
                                ". Give " + two_bounds + ".");
  }
  return {.share = read_flag("share", options[0]),
          .causal = read_flag("causal", options[1]),
          .window = {window[0], window[1]},
          .num_splits = read_option<int>("num_splits", options[3], "a small integer")};
}

RunOptions read_run_options(nb::handle scale) {
  if (scale.is_none()) return {};
  return {read_option<double>("scale", scale, "a number, or None for 1 / sqrt(qk_dim)")};
}

// NOLINTNEXTLINE(performance-no-int-to-ptr): that is how Python libraries hand streams around
Stream as_stream(std::uintptr_t handle) { return reinterpret_cast<Stream>(handle); }

void bind_attention(nb::module_& module) {
  nb::class_<Plan>(module, "Plan")
      .def("__init__",
           [](Plan* self, const nb::tuple& inputs, const nb::tuple& batch, const nb::tuple& options,
              std::uintptr_t stream) {
             const BorrowedInputs in(inputs);
             const BorrowedBatch requests(batch);
             const PlanOptions plan_options = read_plan_options(options);
             const WithoutGil released;
             new (self) Plan(in.views(), requests.views(), plan_options, as_stream(stream));
           })
      .def("update",
           [](Plan& self, const nb::tuple& batch, std::uintptr_t stream) {
             const BorrowedBatch requests(batch);
             const WithoutGil released;
             self.update(requests.views(), as_stream(stream));
           })
      .def(
          "run",
          [](Plan& self, const nb::tuple& inputs, const nb::tuple& outputs, nb::handle scale,
             std::uintptr_t stream) {
            const BorrowedInputs in(inputs);
            const BorrowedOutputs out(outputs);
            const RunOptions options = read_run_options(scale);
            const WithoutGil released;
            self.run(in.views(), out.views(), options, as_stream(stream));
          },
          "inputs"_a, "outputs"_a, "scale"_a.none(), "stream"_a)
      .def("stats", &Plan::stats, nb::call_guard<WithoutGil>())
      .def("describe", &Plan::describe, nb::call_guard<WithoutGil>());

  module.def(
      "paged_attention",
      [](const nb::tuple& inputs, const nb::tuple& batch, const nb::tuple& outputs,
         const nb::tuple& options, nb::handle scale, std::uintptr_t stream) {
        const BorrowedInputs in(inputs);
        const BorrowedBatch requests(batch);
        const BorrowedOutputs out(outputs);
        const PlanOptions plan_options = read_plan_options(options);
        const RunOptions run_options = read_run_options(scale);
        const WithoutGil released;
        paged_attention(in.views(), requests.views(), out.views(), plan_options, run_options,
                        as_stream(stream));
      },
      "inputs"_a, "batch"_a, "outputs"_a, "options"_a, "scale"_a.none(), "stream"_a);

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
      [](nb::handle threads) {
        set_num_threads(read_option<int>("threads", threads, "a small integer"));
      },
      "threads"_a.none(),
      "Limits the threads of CPU calls. 0 follows OMP_NUM_THREADS and PyTorch.");
  module.def(
      "set_isa",
      [](nb::handle isa) {
        set_isa(isa.is_none() ? ""
                              : read_option<std::string>("isa", isa, "a name from info().isas"));
      },
      "isa"_a.none(), "Chooses one of info().isas for new plans. None restores the default.");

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
  module.attr("__version__") = TL_VERSION;
  python::bind_arrays(module);
  python::bind_records(module);
  python::bind_attention(module);
  python::bind_machine(module);
}
