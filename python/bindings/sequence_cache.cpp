#include "sequence_cache.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <functional>

#include "cache_support.h"
#include "trunkline/sequence_cache.h"

namespace trunkline::python {
namespace {

using namespace nb::literals;

using GuardedCache = Guarded<SequenceCache>;

void construct(GuardedCache* self, nb::handle kv_heads, nb::handle head_dim, std::string_view dtype,
               std::optional<int> gpu, nb::handle capacity) {
  const SequenceCache::Format format{.kv_heads = read_integer("kv_heads", kv_heads),
                                     .head_dim = read_integer("head_dim", head_dim),
                                     .dtype = dtype_named(dtype),
                                     .device = device_of(gpu)};
  const int tokens = read_integer("capacity", capacity);
  const WithoutGil released;
  new (self) GuardedCache(SequenceCache(format, tokens));
}

void append_to(GuardedCache& self, const nb::tuple& arrays, const nb::tuple& scales,
               const nb::tuple& rotary, std::uintptr_t stream) {
  Loans loans;
  const NewTokens added = read_new_tokens(arrays, scales, rotary, loans);
  self.use([&](SequenceCache& cache) {
    cache.append(added.k, added.v, added.options, as_stream(stream));
  });
}

/// The caches among the `inputs` are ignored.
void attend(GuardedCache& self, const nb::tuple& inputs, const nb::tuple& outputs,
            const nb::tuple& plan_options, const nb::tuple& run_options, std::uintptr_t stream) {
  Loans loans;
  const Inputs in = read_inputs(inputs, loans);
  const Outputs out = read_outputs(outputs, loans);
  const BorrowedPlanOptions chosen(plan_options);
  const RunOptions options = read_run_options(run_options, loans);
  self.use([&](SequenceCache& cache) {
    cache.attend(in.q, in.appended, out, chosen.options, options, as_stream(stream));
  });
}

void reserve(GuardedCache& self, nb::handle capacity, std::uintptr_t stream) {
  const int tokens = read_integer("capacity", capacity);
  self.use([&](SequenceCache& cache) { cache.reserve(tokens, as_stream(stream)); });
}

void truncate_to(GuardedCache& self, nb::handle length) {
  const int tokens = read_integer("length", length);
  self.use([&](SequenceCache& cache) { cache.truncate(tokens); });
}

}  // namespace

void bind_sequence_cache(nb::module_& module) {
  nb::class_<GuardedCache>(module, "SequenceCache")
      .def("__init__", &construct, "kv_heads"_a.none(), "head_dim"_a.none(), "dtype"_a,
           "gpu"_a.none(), "capacity"_a.none())
      .def("length",
           [](GuardedCache& self) { return self.use(std::mem_fn(&SequenceCache::length)); })
      .def("capacity",
           [](GuardedCache& self) { return self.use(std::mem_fn(&SequenceCache::capacity)); })
      .def("append", &append_to)
      .def("attend", &attend)
      .def("reserve", &reserve, "capacity"_a.none(), "stream"_a)
      .def("truncate", &truncate_to, "length"_a.none())
      .def("export_bits", [](GuardedCache& self, bool of_values) {
        return export_bits(self, [=](const SequenceCache& cache) {
          return of_values ? cache.values() : cache.keys();
        });
      });
}

}  // namespace trunkline::python
