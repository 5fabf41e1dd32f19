#include "records.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "trunkline/trunkline.h"

namespace trunkline::python {

namespace nb = nanobind;

namespace {

/// A read-only record that prints its fields.
template <class T>
class Record {
 public:
  Record(nb::module_& module, const char* name, const char* doc) : type_(module, name, doc) {
    type_.def("__repr__", [name](nb::handle self) {
      nb::list fields;
      for (const nb::handle field : self.attr("__match_args__")) {
        fields.append(nb::str("{}={!r}").format(field, self.attr(field)));
      }
      return nb::str("{}({})").format(name, nb::str(", ").attr("join")(fields));
    });
  }

  template <class Field>
  Record& field(const char* name, Field T::*member, const char* doc) {
    type_.def_ro(name, member, doc);
    names_.append(name);
    type_.attr("__match_args__") = nb::tuple(names_);
    return *this;
  }

 private:
  nb::class_<T> type_;
  nb::list names_;
};

}  // namespace

void bind_records(nb::module_& module) {
  Record<PlanStats>(module, "PlanStats", "What one run of a plan does.")
      .field("requests", &PlanStats::requests, "In the batch.")
      .field("query_tokens", &PlanStats::query_tokens, "Of all requests.")
      .field("kv_bytes_read", &PlanStats::kv_bytes_read, "With a shared range counted once.")
      .field("kv_bytes_saved", &PlanStats::kv_bytes_saved, "What reading per request would add.")
      .field("shared_nodes", &PlanStats::shared_nodes, "Ranges read once for several requests.")
      .field("declined_nodes", &PlanStats::declined_nodes, "Common ranges too short to share.")
      .field("work_items", &PlanStats::work_items, "Pieces that the work is cut into.")
      .field("workers", &PlanStats::workers, "Threads or SMs in use.")
      .field("workspace_bytes", &PlanStats::workspace_bytes, "Memory for partial states.")
      .field("kernel", &PlanStats::kernel, "An instruction set, 'sm90', 'sm80' or 'torch'.");
  module.def("stats_for_torch", [](PlanStats stats, std::int64_t work_items) {
    stats.work_items = work_items;
    stats.workers = 1;
    stats.workspace_bytes = 0;
    stats.kernel = "torch";
    return stats;
  });

  Record<GpuInfo>(module, "GpuInfo", "A CUDA device.")
      .field("name", &GpuInfo::name, "As the driver gives it.")
      .field("compute_capability", &GpuInfo::compute_capability, "90 for Hopper.")
      .field("sms", &GpuInfo::sms, "Streaming multiprocessors.")
      .field("memory_bytes", &GpuInfo::memory_bytes, "In total.")
      .field("supported", &GpuInfo::supported, "Whether this build has kernels for it.")
      .field("kernel", &GpuInfo::kernel, "That new plans use: 'sm90', 'sm80', or '' if none.");

  Record<Info>(module, "Info", "The machine, and what trunkline uses of it.")
      .field("version", &Info::version, "Of trunkline.")
      .field("isa", &Info::isa, "The CPU instruction set that new plans use.")
      .field("isas", &Info::isas, "All that this build and this CPU can run, best first.")
      .field("threads", &Info::threads, "The most that a CPU call uses.")
      .field("cuda_built", &Info::cuda_built, "Whether this build has the CUDA back end.")
      .field("gpus", &Info::gpus, "By device index.");
}

}  // namespace trunkline::python
