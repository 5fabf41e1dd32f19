#include "cuda/plan_memory.h"

namespace trunkline::cuda {

PlanMemory PlanMemory::at(std::byte* base, const plan::Room& room, const plan::Settings& settings) {
  const plan::Extent capacity = room.capacity.of_parts(settings.mask);
  const int32_t shares = settings.model.max_shares();
  PlanMemory memory{};
  const auto place = [&]<class T>(T*& array, int64_t count) {
    if (base != nullptr) array = reinterpret_cast<T*>(base + memory.bytes);
    memory.bytes += round_up(count * sizeof(T), Workspace::kAlignment);
  };
  place(memory.planned, 1);
  place(memory.kept.tally, 1);
  place(memory.kept.share_begin, shares + 1);
  place(memory.kept.requests, capacity.requests);
  place(memory.kept.order, capacity.requests);
  place(memory.kept.common_ends, capacity.requests + 1);
  place(memory.kept.rows, capacity.query_tokens);
  place(memory.kept.items, settings.limits.cells + shares);
  place(memory.kept.pages, capacity.table_entries);
  place(memory.nodes, 2 * capacity.requests);
  memory.scratch_bytes = plan::scratch_bytes(capacity.requests, settings);
  place(memory.scratch, static_cast<int64_t>(memory.scratch_bytes));

  auto* states = static_cast<std::byte*>(room.workspace);
  if (states == nullptr) {
    place(states, static_cast<int64_t>(Workspace::bytes(settings.shape, settings.limits.states)));
  }
  if (base != nullptr) {
    memory.workspace = Workspace::in(states, settings.shape, settings.limits.states);
  }
  return memory;
}

}  // namespace trunkline::cuda
