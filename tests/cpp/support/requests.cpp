#include "support/requests.h"

#include <algorithm>
#include <random>
#include <utility>

template class std::vector<trunkline::test::Request>;

namespace trunkline::test {
namespace {

Requests deal(int Request::*field, const std::vector<int>& values, Requests requests) {
  for (std::size_t i = 0; i < requests.size(); ++i) requests[i].*field = values[i % values.size()];
  return requests;
}

}  // namespace

Requests lengths(const std::vector<int>& tokens) {
  Requests requests;
  for (const int length : tokens) requests.push_back({.length = length});
  return requests;
}

Requests copies(int count, int tokens) { return lengths(std::vector<int>(count, tokens)); }

Requests behind(int tokens, Requests requests) {
  static int last_id = 0;
  const Request::Node node{++last_id, tokens};
  for (Request& request : requests) {
    request.length += tokens;
    request.path.insert(request.path.begin(), node);
  }
  return requests;
}

Requests operator+(Requests left, const Requests& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

Requests tree(int fanout, const std::vector<int>& level_tokens) {
  if (level_tokens.size() == 1) return lengths(level_tokens);
  Requests children;
  for (int child = 0; child < fanout; ++child) {
    children = children + tree(fanout, {level_tokens.begin() + 1, level_tokens.end()});
  }
  return behind(level_tokens.front(), children);
}

Requests comb(int depth, int node_tokens, int private_tokens) {
  Requests requests = lengths({private_tokens});
  for (int level = 0; level < depth; ++level) {
    requests = behind(node_tokens, requests + lengths({private_tokens}));
  }
  return requests;
}

Requests with_queries(const std::vector<int>& queries, Requests requests) {
  return deal(&Request::queries, queries, std::move(requests));
}

Requests with_unused_queries(const std::vector<int>& queries, Requests requests) {
  return deal(&Request::unused_queries, queries, std::move(requests));
}

Requests with_left_pad(const std::vector<int>& tokens, Requests requests) {
  requests = deal(&Request::left_pad, tokens, std::move(requests));
  for (Request& request : requests) {
    request.left_pad = std::min(request.left_pad, request.length);
    request.length -= request.left_pad;
  }
  return requests;
}

Requests shuffled(Requests requests, unsigned seed) {
  std::shuffle(requests.begin(), requests.end(), std::mt19937(seed));
  return requests;
}

}  // namespace trunkline::test
