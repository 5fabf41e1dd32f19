#include "cases/cases.h"

#include "cases/features.h"

namespace trunkline::test {

Cases named_cases() {
  Groups groups = basic_cases();
  groups.emplace_back("latent", latent_cases());
  for (const auto features :
       {addressing_features, mask_features, scoring_features, fp8_features, appending_features}) {
    for (auto& group : features()) {
      for (Case& spec : group.second) spec.brief = true;
      groups.push_back(std::move(group));
    }
  }
  return named_by_group(std::move(groups));
}

Cases named_by_group(Groups&& groups) {
  Cases all;
  for (auto& [group, cases] : groups) {
    for (Case& spec : cases) {
      spec.name = group + ("_" + spec.name);
      all.push_back(std::move(spec));
    }
  }
  return all;
}

}  // namespace trunkline::test
