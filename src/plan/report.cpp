#include "plan/report.h"

#include <algorithm>
#include <array>
#include <iomanip>
#include <map>
#include <sstream>
#include <vector>

namespace trunkline::plan {
namespace {

std::string counted(int64_t count, const char* noun) {
  return std::to_string(count) + " " + noun + (count == 1 ? "" : "s");
}

std::string in_units(int64_t bytes) {
  constexpr std::array kUnits{"B", "kB", "MB", "GB", "TB"};
  auto value = static_cast<double>(bytes);
  size_t unit = 0;
  for (; value >= 1000 && unit + 1 < kUnits.size(); ++unit) value /= 1000;
  std::ostringstream text;
  text << std::fixed << std::setprecision(unit == 0 ? 0 : 1) << value << ' ' << kUnits[unit];
  return text.str();
}

/// Draws the chosen nodes as a tree, with the leaves under each summed up in one line.
class ForestDrawing {
 public:
  explicit ForestDrawing(const Forest& forest) : forest_(forest) {
    for (int32_t i = 0; i < forest.node_count(); ++i) {
      const Node& node = forest.nodes[i];
      if (!node.chosen) continue;
      Children& siblings = children_[node.above];
      if (node.is_shared()) {
        siblings.shared.push_back(i);
      } else {
        siblings.leaf_tokens.push_back(forest.own_token_count(node));
      }
    }
  }

  std::string draw() {
    draw_children(kNoNode, "");
    return text_.str();
  }

 private:
  static constexpr size_t kMaxSiblings = 6;
  static constexpr int kMaxLines = 40;

  struct Children {
    std::vector<int32_t> shared;
    std::vector<int32_t> leaf_tokens;
  };

  // NOLINTNEXTLINE(misc-no-recursion): no deeper than kMaxLevels
  void draw_children(int32_t parent, const std::string& indent) {
    const auto& [shared, leaf_tokens] = children_[parent];
    size_t drawn = 0;
    for (; drawn < std::min(shared.size(), kMaxSiblings) && lines_ < kMaxLines; ++drawn) {
      const Node& node = forest_.nodes[shared[drawn]];
      const bool last = drawn + 1 == shared.size() && leaf_tokens.empty();
      start_line(indent, last) << counted(forest_.own_token_count(node), "token") << " shared by "
                               << counted(node.ranks.size(), "request");
      draw_children(shared[drawn], indent + (last ? "   " : "|  "));
    }
    if (drawn < shared.size()) {
      start_line(indent, leaf_tokens.empty())
          << "... " << counted(static_cast<int64_t>(shared.size() - drawn), "more subtree");
    }
    if (leaf_tokens.empty()) return;
    const auto [least, most] = std::ranges::minmax(leaf_tokens);
    start_line(indent, true) << counted(static_cast<int64_t>(leaf_tokens.size()), "request")
                             << " with " << (least == most ? "" : std::to_string(least) + " to ")
                             << counted(most, "private token");
  }

  std::ostream& start_line(const std::string& indent, bool last) {
    ++lines_;
    return text_ << '\n' << indent << (last ? "`- " : "|- ");
  }

  const Forest& forest_;
  std::map<int32_t, Children> children_;
  std::ostringstream text_;
  int lines_ = 0;
};

}  // namespace

PlanStats count(const Planned& planned, const Settings& settings) {
  const Forest& forest = planned.forest;
  const int64_t token_bytes = int64_t{settings.shape.kv_bytes()} * settings.shape.cache_heads();
  PlanStats stats;
  for (int32_t i = 0; i < forest.node_count(); ++i) {
    const Node& node = forest.nodes[i];
    if (!node.chosen) continue;
    const int64_t bytes = forest.own_token_count(node) * token_bytes;
    stats.kv_bytes_read += bytes;
    stats.kv_bytes_saved += bytes * (node.ranks.size() - 1);
  }
  stats.requests = planned.requests.given;
  const Tally& tally = *planned.work.tally;
  stats.query_tokens = tally.tokens;
  stats.shared_nodes = planned.choices.shared;
  stats.declined_nodes = planned.choices.declined;
  stats.work_items = tally.items;
  stats.workers = tally.workers;
  stats.workspace_bytes = static_cast<int64_t>(Workspace::bytes(settings.shape, tally.states));
  return stats;
}

std::string describe(const Planned& planned, const PlanStats& stats) {
  const int64_t unshared = stats.kv_bytes_read + stats.kv_bytes_saved;
  std::ostringstream text;
  text << "Plan for " << counted(stats.requests, "request") << " ("
       << counted(stats.query_tokens, "query token") << "): " << counted(stats.work_items, "item")
       << " on " << counted(stats.workers, "worker") << ", kernel " << stats.kernel << "\nReads "
       << in_units(stats.kv_bytes_read) << " of KV and saves " << in_units(stats.kv_bytes_saved);
  if (unshared > 0) text << " (" << (stats.kv_bytes_saved * 100 + unshared / 2) / unshared << "%)";
  if (stats.declined_nodes > 0) {
    text << "; " << counted(stats.declined_nodes, "common range") << " too short to share";
  }
  if (planned.requests.count > planned.requests.given) {
    text << "\nThe sink tokens of each request are drawn as a request of their own";
  }
  if (planned.thrift_step > 0) text << "\nIt shares or cuts less than it would with more memory";
  if (planned.requests.fault.exists()) text << "\nThe batch has a bad value, which check() names";
  return text.str() + ForestDrawing(planned.forest).draw();
}

PlanRanges list_ranges(const Planned& planned, int32_t page_size) {
  const Forest& forest = planned.forest;
  PlanRanges list;
  for (int32_t i = 0; i < planned.work.tally->rows; ++i) {
    const Row& row = planned.work.rows[i];
    list.rows.push_back({row.token, row.slot, row.visible.begin, row.visible.end});
  }
  for (int32_t i = 0; i < forest.node_count(); ++i) {
    const Node& node = forest.nodes[i];
    if (!node.chosen) continue;
    const Request& request = planned.requests.at_rank(node.ranks.begin);
    const Range rows = forest.rows(node);
    for (const int side : {0, 1}) {
      const Range tokens = forest.own_tokens(node, side);
      if (tokens.empty()) continue;
      const int64_t round = (node.level * 2 + side) * 2 + (request.part == Part::sinks ? 1 : 0);
      list.ranges.push_back(
          {rows.begin, rows.end, tokens.begin, tokens.end, std::ssize(list.slots), round});
      for (int32_t at = tokens.begin + request.shift; at < tokens.end + request.shift; ++at) {
        const int64_t page = planned.work.pages[request.table + at / page_size];
        list.slots.push_back(page * page_size + at % page_size);
      }
    }
  }
  return list;
}

}  // namespace trunkline::plan
