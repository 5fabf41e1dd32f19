// A small language for who shares what, whatever the page size.
//
//   behind(256, lengths({1, 9}) + behind(64, copies(3, 5)))
//
// is five requests on one trunk of 256 tokens, of which three also share the next 64.
#pragma once

#include <vector>

namespace trunkline::test {

struct Request {
  /// A run of tokens that every request with the same `id` holds in the same pages.
  struct Node {
    int id;
    int tokens;
  };

  int length = 0;
  int queries = 1;
  std::vector<int> pages{};  ///< the row of the block table; empty: derived from `path`
  std::vector<Node> path{};  ///< from the root; the tokens after it are private
  int unused_queries = 0;    ///< tokens of q after the real ones
  int left_pad = 0;          ///< tokens before the first, which `path` counts and `length` does not

  int position(int query) const { return length - queries + query; }
  int tokens_in_q() const { return queries + unused_queries; }
  int tokens_in_cache() const { return left_pad + length; }
};

using Requests = std::vector<Request>;

/// Requests that share nothing.
Requests lengths(const std::vector<int>& tokens);
Requests copies(int count, int tokens);

/// Puts `tokens` shared ones before every request. A negative length ends inside them.
Requests behind(int tokens, Requests requests);

Requests operator+(Requests left, const Requests& right);

/// A full tree with one node length per level. The last level is private.
Requests tree(int fanout, const std::vector<int>& level_tokens);

/// A chain of nodes, from each of which one request branches off.
Requests comb(int depth, int node_tokens, int private_tokens);

/// Deals out `queries` in turn.
Requests with_queries(const std::vector<int>& queries, Requests requests);

Requests with_unused_queries(const std::vector<int>& queries, Requests requests);

/// Turns the first tokens of each request into padding, as far as it has them.
Requests with_left_pad(const std::vector<int>& tokens, Requests requests);

Requests shuffled(Requests requests, unsigned seed = 0);

}  // namespace trunkline::test

// The tests are not optimised, and GoogleTest copies each case several times as a program starts.
extern template class std::vector<trunkline::test::Request>;
