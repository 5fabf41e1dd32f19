// What the bindings of both caches need.
#pragma once

#include <algorithm>
#include <mutex>

#include "groups.h"
#include "options.h"
#include "without_gil.h"

namespace trunkline::python {

/// Calls run without the GIL, so a lock of its own makes them take turns.
template <class Cache>
class Guarded {
 public:
  explicit Guarded(Cache cache) : cache_(std::move(cache)) {}

  template <class Call>
  auto use(Call call) {
    const WithoutGil released;
    const std::scoped_lock lock(mutex_);
    return call(cache_);
  }

 private:
  std::mutex mutex_;
  Cache cache_;
};

template <class T>
nb::capsule owner_of(std::unique_ptr<T> value) {
  nb::capsule owner(value.get(), [](void* held) noexcept { delete static_cast<T*>(held); });
  static_cast<void>(value.release());
  return owner;
}

/// The view that `choose` takes of the cache, as integers of the elements' size, which every
/// version of every library can take and view as it likes. The array holds the memory, so it stays
/// valid when the cache moves on.
template <class Cache, class Choose>
auto export_bits(Guarded<Cache>& guarded, Choose choose) {
  auto [view, memory] = guarded.use([&](const Cache& cache) {
    return std::pair(choose(cache), std::make_unique<std::shared_ptr<void>>(cache.memory()));
  });
  std::array<size_t, View::kMaxRank> shape{};
  std::ranges::copy(view.shape, shape.begin());
  const nb::dlpack::dtype integer{static_cast<std::uint8_t>(nb::dlpack::dtype_code::Int),
                                  static_cast<std::uint8_t>(8 * size_of(view.dtype)), 1};
  return nb::ndarray<nb::array_api>(view.data, view.rank, shape.data(), owner_of(std::move(memory)),
                                    view.strides.data(), integer, dlpack_type_of(view.device),
                                    view.device.index);
}

}  // namespace trunkline::python
