#include "sequence_cache.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <functional>
#include <mutex>

#include "groups.h"
#include "options.h"
#include "trunkline/sequence_cache.h"
#include "without_gil.h"

namespace trunkline::python {
namespace {

using namespace nb::literals;

/// Calls run without the GIL, so a lock of its own makes them take turns.
class GuardedCache {
 public:
  explicit GuardedCache(SequenceCache cache) : cache_(std::move(cache)) {}

  template <class Call>
  auto use(Call call) {
    const WithoutGil released;
    const std::scoped_lock lock(mutex_);
    return call(cache_);
  }

 private:
  std::mutex mutex_;
  SequenceCache cache_;
};

/// Integers of the elements' size, which every version of every library can take and view as it
/// likes. The array holds the memory, so it stays valid when the cache moves on.
auto export_bits(GuardedCache& self, bool of_values) {
  using Memory = std::shared_ptr<void>;
  auto [view, memory] = self.use([=](const SequenceCache& cache) {
    return std::pair(of_values ? cache.values() : cache.keys(),
                     std::make_unique<Memory>(cache.memory()));
  });
  const nb::capsule owner(memory.get(),
                          [](void* held) noexcept { delete static_cast<Memory*>(held); });
  static_cast<void>(memory.release());
  std::array<size_t, View::kMaxRank> shape{};
  std::ranges::copy(view.shape, shape.begin());
  const nb::dlpack::dtype integer{static_cast<std::uint8_t>(nb::dlpack::dtype_code::Int),
                                  static_cast<std::uint8_t>(8 * size_of(view.dtype)), 1};
  const int type = view.device.is_cpu() ? nb::device::cpu::value : nb::device::cuda::value;
  return nb::ndarray<nb::array_api>(view.data, view.rank, shape.data(), owner, view.strides.data(),
                                    integer, type, view.device.index);
}

void construct(GuardedCache* self, nb::handle kv_heads, nb::handle head_dim, std::string_view dtype,
               std::optional<int> gpu, nb::handle capacity) {
  const SequenceCache::Format format{.kv_heads = read_integer("kv_heads", kv_heads),
                                     .head_dim = read_integer("head_dim", head_dim),
                                     .dtype = dtype_named(dtype),
                                     .device = gpu ? Device::cuda(*gpu) : Device::cpu()};
  const int tokens = read_integer("capacity", capacity);
  const WithoutGil released;
  new (self) GuardedCache(SequenceCache(format, tokens));
}

void append_to(GuardedCache& self, const nb::tuple& arrays, const nb::tuple& scales,
               const nb::tuple& rotary, std::uintptr_t stream) {
  Loans loans;
  const View k = loans.borrow("k", arrays[0]);
  const View v = loans.borrow("v", arrays[1]);
  const AppendOptions options{.k_scale = read_scale("k_scale", scales[0], loans),
                              .v_scale = read_scale("v_scale", scales[1], loans),
                              .rotary = read_rotary(rotary, loans)};
  self.use([&](SequenceCache& cache) { cache.append(k, v, options, as_stream(stream)); });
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
      .def("export_bits", &export_bits);
}

}  // namespace trunkline::python
