"""The order in which a compiled graph runs its nodes, so that communication overlaps with computation."""

from typing import NamedTuple

import numpy as np

AHEAD_BYTES = 1 << 22
"""Work that runs before its turn may raise the graph's peak by so many bytes, or by twice its largest result.

Without a bound, the first wait of a backward graph would be filled with everything that the graph recomputes.
"""


class ScheduledNode(NamedTuple):
    """A node of a compiled graph. Nodes refer to one another by their positions in Inductor's order."""

    needs: set[int]
    is_start: bool
    is_wait: bool
    nbytes: int
    """The bytes that the node allocates."""


class FreedBuffer(NamedTuple):
    """A buffer that the graph frees after the last of the nodes that use it."""

    nbytes: int
    users: set[int]


class _Memory:
    """The bytes in use at each node, if the nodes that are left run in Inductor's order."""

    def __init__(self, sizes: list[int], freed: list[FreedBuffer]) -> None:
        self._sizes = sizes
        self._used_by: list[list[FreedBuffer]] = [[] for _ in sizes]
        steps = np.array([*sizes, 0], dtype=np.int64)
        for size, users in freed:
            steps[max(users) + 1] -= size
            buffer = FreedBuffer(size, set(users))
            for i in users:
                self._used_by[i].append(buffer)
        self._in_use = steps.cumsum()
        self._limit = self._in_use.max() + max(AHEAD_BYTES, 2 * max(sizes, default=0))

    def fits(self, node: int, turn: int) -> bool:
        """Return whether `node` may run ahead of the node `turn`, and of all between them, within the limit."""
        return node <= turn or bool(self._in_use[turn:node].max() + self._sizes[node] <= self._limit)

    def run(self, node: int, turn: int) -> None:
        """Note that `node` runs now, ahead of the node `turn`, which is the next in Inductor's order."""
        self._in_use[turn:node] += self._sizes[node]
        for size, users in self._used_by[node]:
            last = max(users)
            users.remove(node)
            self._in_use[max(turn, max(users, default=-1) + 1) : last + 1] -= size


def overlapped_order(nodes: list[ScheduledNode], freed: list[FreedBuffer]) -> list[int]:
    """Return a topological order: first what the next start needs, waits last, and otherwise the order given."""
    count = len(nodes)
    users: list[list[int]] = [[] for _ in nodes]
    feeds = [i if node.is_start else count for i, node in enumerate(nodes)]  # the first start that depends on each
    for i in reversed(range(count)):
        for j in nodes[i].needs:
            users[j].append(i)
            feeds[j] = min(feeds[j], feeds[i])

    missing = [len(node.needs) for node in nodes]
    ready, order, done = {i for i in range(count) if not missing[i]}, [], [False] * count
    turn, memory = 0, _Memory([node.nbytes for node in nodes], freed)
    while ready:
        while turn < count and (done[turn] or nodes[turn].is_wait):
            turn += 1
        by_urgency = sorted(ready, key=lambda i: (nodes[i].is_wait, feeds[i], i))
        chosen = next(i for i in by_urgency if nodes[i].is_wait or nodes[i].is_start or memory.fits(i, turn))
        order.append(chosen)
        ready.remove(chosen)
        done[chosen] = True
        memory.run(chosen, turn)
        for j in users[chosen]:
            missing[j] -= 1
            if not missing[j]:
                ready.add(j)
    return order
