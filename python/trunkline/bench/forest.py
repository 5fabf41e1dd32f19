"""Which requests of a batch hold which tokens, and the pages that an engine would give them."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS = 16


class Block(NamedTuple):
    id: int
    tokens: int


Request = tuple[Block, ...]
"""Requests share the blocks that they start with. Each ends in a block of its own."""


@dataclass(frozen=True)
class Node:
    """A run of tokens that requests `first` to `end - 1` hold."""

    first: int
    end: int
    tokens: int
    depth: int

    @property
    def requests(self) -> int:
        return self.end - self.first


@dataclass(frozen=True)
class Paging:
    block_table: NDArray[np.int32]
    seq_lens: NDArray[np.int32]
    pages_of: dict[Node, NDArray[np.int32]]


class Forest:
    """The prefix trees of a batch. Requests are renumbered so that sharers are adjacent."""

    def __init__(self, requests: Iterable[Request], page_tokens: int = PAGE_TOKENS) -> None:
        ordered = sorted(requests)
        self.page_tokens = page_tokens
        self.requests = len(ordered)
        self.nodes = _grow(ordered, page_tokens)
        self.distinct_tokens = sum(node.tokens for node in self.nodes)
        self.total_tokens = sum(node.tokens * node.requests for node in self.nodes)
        self.shares = self.distinct_tokens < self.total_tokens
        self.pages = sum(self._pages_for(node.tokens) for node in self.nodes)

    def paths(self) -> list[list[Node]]:
        """Each request's nodes, from its root to its leaf."""
        paths: list[list[Node]] = [[] for _ in range(self.requests)]
        for node in self.nodes:
            for path in paths[node.first : node.end]:
                path.append(node)
        return paths

    def ahead(self) -> dict[Node, NDArray[np.int64]]:
        """For each request of each node, its tokens from the node's first to its own last."""
        ahead = {node: np.zeros(node.requests, np.int64) for node in self.nodes}
        for request, path in enumerate(self.paths()):
            tokens = 0
            for node in reversed(path):
                ahead[node][request - node.first] = tokens = tokens + node.tokens
        return ahead

    def first_seen(self, reach: int | None) -> dict[Node, int]:
        """Of each node's tokens, the first that is among the last `reach` of some request."""
        if reach is None:
            return dict.fromkeys(self.nodes, 0)
        ahead = self.ahead().items()
        return {node: min(max(int(each.min()) - reach, 0), node.tokens) for node, each in ahead}

    def seen_tokens(self, reach: int | None) -> int:
        return self.distinct_tokens - sum(self.first_seen(reach).values())

    def levels(self) -> list[list[Node]]:
        """The shared nodes by depth, then all leaves: the calls that a cascade makes."""
        shared = sorted((node for node in self.nodes if node.requests > 1), key=lambda n: n.depth)
        by_depth = [list(level) for _, level in groupby(shared, key=lambda n: n.depth)]
        return [*by_depth, [node for node in self.nodes if node.requests == 1]]

    def shuffled_paging(self) -> Paging:
        ids = np.random.default_rng(0).permutation(self.pages).astype(np.int32)
        ends = np.cumsum([self._pages_for(node.tokens) for node in self.nodes])
        pages_of = dict(zip(self.nodes, np.split(ids, ends[:-1]), strict=True))
        paths = self.paths()
        lengths = [sum(node.tokens for node in path) for path in paths]
        table = np.full((self.requests, self._pages_for(max(lengths))), -1, np.int32)
        for row, path in zip(table, paths, strict=True):
            pages = np.concatenate([pages_of[node] for node in path])
            row[: len(pages)] = pages
        return Paging(table, np.array(lengths, np.int32), pages_of)

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)


def _grow(ordered: list[Request], page_tokens: int) -> list[Node]:
    """Lists the nodes depth first, so parents precede children and siblings are in order."""
    nodes = []
    pending = [(0, len(ordered), 0, 0, 0)]
    while pending:
        first, end, position, depth, tokens = pending.pop()
        # What the first and the last of sorted requests have in common, all have.
        pairs = zip(ordered[first][position:], ordered[end - 1][position:], strict=False)
        common = [block for block, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        tokens += sum(block.tokens for block in common)
        position += len(common)
        if end - first == 1:
            nodes.append(Node(first, end, tokens, depth))
            continue
        # A page that sharers fill differently cannot be shared: each child copies its start.
        copied = tokens % page_tokens
        if tokens > copied:
            nodes.append(Node(first, end, tokens - copied, depth))
            depth += 1
        for _, child in groupby(request[position] for request in reversed(ordered[first:end])):
            start = end - len(list(child))
            pending.append((start, end, position, depth, copied))
            end = start
    return nodes
