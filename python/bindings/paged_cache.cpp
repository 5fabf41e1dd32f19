#include "paged_cache.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include "cache_support.h"
#include "trunkline/paged_cache.h"

namespace trunkline::python {
namespace {

using namespace nb::literals;
using Cache = Guarded<PagedCache>;
using Sequence = PagedCache::Sequence;

/// The package converts every list of integers to this.
using Integers = nb::ndarray<const std::int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

/// A copy, since another thread may change the array once the GIL is released.
std::vector<std::int64_t> listed(const Integers& values) {
  return {values.data(), values.data() + values.size()};
}

std::optional<std::int64_t> read_optional_integer(const char* name, nb::handle value) {
  return value.is_none() ? std::nullopt : std::optional<std::int64_t>(read_integer(name, value));
}

void construct(Cache* self, const nb::tuple& sizes, std::string_view dtype,
               std::optional<int> gpu) {
  const PagedCache::Format format{.layers = read_integer("layers", sizes[1]),
                                  .kv_heads = read_integer("kv_heads", sizes[2]),
                                  .head_dim = read_integer("head_dim", sizes[3]),
                                  .v_dim = read_optional_integer("v_dim", sizes[4]),
                                  .latent = read_flag("latent", sizes[5]),
                                  .page_size = read_integer("page_size", sizes[6]),
                                  .dtype = dtype_named(dtype),
                                  .device = device_of(gpu)};
  const int pages = read_integer("pages", sizes[0]);
  const WithoutGil released;
  new (self) Cache(PagedCache(format, pages));
}

nb::tuple extend(Cache& self, const Integers& sequences, const Integers& counts,
                 std::uintptr_t stream) {
  auto owned = self.use([stream, ids = listed(sequences), added = listed(counts)](auto& cache) {
    return std::make_unique<PagedCache::Step>(cache.extend(ids, added, as_stream(stream)));
  });
  PagedCache::Step& step = *owned;
  const nb::capsule owner = owner_of(std::move(owned));
  const auto array = [&]<class T>(std::vector<T>& values, std::initializer_list<size_t> shape) {
    return nb::ndarray<nb::numpy, T>(values.data(), shape, owner);
  };
  const auto vector = [&](auto& values) { return array(values, {values.size()}); };
  return nb::make_tuple(
      array(step.block_table, {step.seq_lens.size(), static_cast<size_t>(step.max_pages)}),
      vector(step.seq_lens), vector(step.cu_seqlens_q), vector(step.slots), vector(step.positions));
}

void append_to(Cache& self, Sequence sequence, const nb::tuple& arrays, const nb::tuple& scales,
               const nb::tuple& rotary, std::uintptr_t stream) {
  Loans loans;
  const NewTokens added = read_new_tokens(arrays, scales, rotary, loans);
  self.use([&](PagedCache& cache) {
    cache.append(sequence, added.k, added.v, added.options, as_stream(stream));
  });
}

/// A method whose arguments need no conversion.
template <auto kMethod, class... Arguments>
auto call(Cache& self, Arguments... arguments) {
  return self.use([&](PagedCache& cache) { return (cache.*kMethod)(arguments...); });
}

}  // namespace

void bind_paged_cache(nb::module_& module) {
  const nb::exception<CacheFull> full(module, "CacheFullError", PyExc_RuntimeError);
  full.attr("__module__") = "trunkline";
  nb::class_<Cache>(module, "PagedCache")
      .def("__init__", &construct, "sizes"_a, "dtype"_a, "gpu"_a.none())
      .def("add",
           [](Cache& self, const Integers& tokens) {
             return call<&PagedCache::add>(self, listed(tokens));
           })
      .def("fork", &call<&PagedCache::fork, Sequence, std::optional<std::int64_t>>, "sequence"_a,
           "length"_a.none())
      .def("extend", &extend)
      .def("append", &append_to)
      .def("remember",
           [](Cache& self, Sequence sequence, const Integers& tokens) {
             call<&PagedCache::remember>(self, sequence, listed(tokens));
           })
      .def("forget", &call<&PagedCache::forget>)
      .def("reorder",
           [](Cache& self, const Integers& sequences, const Integers& sources) {
             call<&PagedCache::reorder>(self, listed(sequences), listed(sources));
           })
      .def("truncate", &call<&PagedCache::truncate, Sequence, std::int64_t>)
      .def("free", &call<&PagedCache::free, Sequence>)
      .def("reserve",
           [](Cache& self, std::int64_t pages, std::uintptr_t stream) {
             call<&PagedCache::reserve>(self, pages, as_stream(stream));
           })
      .def("length", &call<&PagedCache::length, Sequence>)
      .def("pages", &call<&PagedCache::pages>)
      .def("used_pages", &call<&PagedCache::used_pages>)
      .def("page_bytes", &call<&PagedCache::page_bytes>)
      .def("export_bits", [](Cache& self, std::int64_t layer, bool of_values) {
        return export_bits(self, [=](const PagedCache& cache) {
          return of_values ? cache.v_cache(layer) : cache.k_cache(layer);
        });
      });
}

}  // namespace trunkline::python
