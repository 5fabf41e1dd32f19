// The arrays that outlive a stage of the planner.
#pragma once

#include "core/work.h"

namespace trunkline::plan {

struct Request;

/// Their names, for an executor's `keep`. On a GPU, also their places, which the host chooses from
/// the plan's capacity, so that a captured kernel finds them whatever the batch.
struct Kept {
  Request* requests;
  int32_t* order;
  int32_t* common_ends;
  int32_t* pages;
  Tally* tally;
  Row* rows;
  WorkItem* items;
  int32_t* share_begin;
};

}  // namespace trunkline::plan
