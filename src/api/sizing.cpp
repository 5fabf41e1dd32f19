#include "api/sizing.h"

#include <memory>

#include "api/batch.h"
#include "core/require.h"

namespace trunkline::api {
namespace {

void check_capacity(const Capacity& capacity, const Shape& shape) {
  const auto check = [](int64_t value, int64_t most, const char* what) {
    require(value >= 0 && value <= most, "capacity has ", value, " ", what, ". Give 0 to ", most,
            ".");
  };
  check(capacity.requests, kMaxRequests, "requests");
  check(capacity.query_tokens, plan::kMaxQueryHeads / shape.q_heads, "query tokens");
  check(capacity.max_pages.value_or(0), INT32_MAX - 1, "pages per request");
}

}  // namespace

Sizing::Sizing(const PlanOptions& options, const Shape& shape, Device device)
    : declared_(options.capacity), workspace_(options.workspace) {
  if (declared_) {
    check_capacity(*declared_, shape);
    capacity_ = {declared_->requests, declared_->query_tokens,
                 declared_->requests * declared_->max_pages.value_or(0)};
  }
  if (workspace_) {
    require(workspace_->device == device, "workspace is on ", workspace_->device,
            ", but k_cache is on ", device, ". Move them to one device.");
    require(workspace_->data != nullptr || workspace_->bytes == 0, "workspace has ",
            workspace_->bytes, " bytes but no memory: its data is null. Pass an allocated array.");
  }
}

plan::Extent Sizing::capacity_for(const plan::BatchArrays& batch, int64_t query_tokens) const {
  plan::Extent extent{batch.size, query_tokens, batch.table_entries()};
  if (!declared_) return grown_for(extent);

  require(extent.requests <= capacity_.requests && query_tokens <= capacity_.query_tokens,
          "the batch has ", extent.requests, " requests and ", query_tokens,
          " query tokens, but the plan's capacity is (", capacity_.requests, ", ",
          capacity_.query_tokens, "). Make a plan with a larger capacity.");
  if (declared_->max_pages) {
    require(extent.table_entries <= capacity_.table_entries, "block_table has ",
            extent.table_entries, " entries, but the plan's capacity is ", capacity_.requests,
            " requests of ", *declared_->max_pages, " pages. Make a plan with a larger capacity.");
  } else if (!batch.is_csr()) {
    extent.table_entries = capacity_.requests * batch.table_width;
  }
  return grown_for(extent);
}

plan::Extent Sizing::grown_for(plan::Extent extent) const {
  // A CSR table gains a few entries at nearly every step.
  if (extent.table_entries > capacity_.table_entries && capacity_.table_entries > 0 &&
      !workspace_) {
    extent.table_entries = static_cast<int64_t>(with_room_to_grow(extent.table_entries));
  }
  return {greater(capacity_.requests, extent.requests),
          greater(capacity_.query_tokens, extent.query_tokens),
          greater(capacity_.table_entries, extent.table_entries)};
}

plan::Room Sizing::room_for(const plan::Extent& capacity, const plan::Settings& settings,
                            bool is_captured) const {
  require(!is_captured || capacity == capacity_, "the batch needs a capacity of ",
          capacity.requests, " requests, ", capacity.query_tokens, " query tokens and ",
          capacity.table_entries, " block_table entries, but the plan has ", capacity_.requests,
          ", ", capacity_.query_tokens, " and ", capacity_.table_entries,
          ", and cannot grow since a CUDA graph has captured it. Make the plan with a capacity "
          "for the largest batch and table, or use another plan.");
  if (!workspace_) return {capacity};

  const size_t needed = workspace_bytes(capacity, settings);
  require(workspace_->bytes >= needed, "workspace has ", workspace_->bytes,
          " bytes, but a plan for ", capacity.requests, " requests and ", capacity.query_tokens,
          " query tokens needs ", needed, ". Pass a larger one; workspace_bytes gives the size.");
  void* data = workspace_->data;
  size_t bytes = workspace_->bytes;
  return {capacity, std::align(Workspace::kAlignment, 1, data, bytes)};
}

size_t Sizing::workspace_bytes(const plan::Extent& capacity, const plan::Settings& settings) {
  return Workspace::bytes(settings.shape, plan::state_budget(capacity, settings)) +
         Workspace::kAlignment;
}

}  // namespace trunkline::api
