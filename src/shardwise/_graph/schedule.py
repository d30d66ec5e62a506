"""The order in which a compiled graph runs its nodes, so that traffic overlaps with work."""

import numpy as np

AHEAD_BYTES = 1 << 22
"""Work that runs before its turn may raise the graph's peak by so many bytes, or by twice its largest result.

Without a bound, the first wait of a backward graph would be filled with everything that the graph recomputes.
"""

Freed = tuple[int, set[int]]
"""The bytes of a buffer that the graph frees, and the nodes that use it."""


class _Memory:
    """The bytes in use at each node, if the nodes that are left run in the order given."""

    def __init__(self, sizes: list[int], freed: list[Freed]) -> None:
        self._sizes = sizes
        self._used_by: list[list[Freed]] = [[] for _ in sizes]
        steps = np.array([*sizes, 0], dtype=np.int64)
        for size, users in freed:
            steps[max(users) + 1] -= size
            buffer = size, set(users)
            for i in users:
                self._used_by[i].append(buffer)
        self._in_use = steps.cumsum()
        self._limit = self._in_use.max() + max(AHEAD_BYTES, 2 * max(sizes, default=0))

    def has_room(self, node: int, turn: int) -> bool:
        """Whether `node` may run ahead of the node `turn`, and of all between them."""
        return node <= turn or bool(self._in_use[turn:node].max() + self._sizes[node] <= self._limit)

    def run(self, node: int, turn: int) -> None:
        self._in_use[turn:node] += self._sizes[node]
        for size, users in self._used_by[node]:
            last = max(users)
            users.remove(node)
            self._in_use[max(turn, max(users, default=-1) + 1) : last + 1] -= size


def overlap(
    needs: list[set[int]], starts: list[bool], waits: list[bool], sizes: list[int], freed: list[Freed]
) -> list[int]:
    """A topological order: first what the next start needs, waits last, and otherwise the order given.

    `sizes` are the bytes that each node allocates.
    """
    count = len(needs)
    users: list[list[int]] = [[] for _ in needs]
    feeds = [i if start else count for i, start in enumerate(starts)]
    for i in reversed(range(count)):
        for j in needs[i]:
            users[j].append(i)
            feeds[j] = min(feeds[j], feeds[i])

    missing = [len(need) for need in needs]
    ready, order, done = {i for i in range(count) if not missing[i]}, [], [False] * count
    turn, memory = 0, _Memory(sizes, freed)
    while ready:
        while turn < count and (done[turn] or waits[turn]):
            turn += 1
        by_urgency = sorted(ready, key=lambda i: (waits[i], feeds[i], i))
        chosen = next(i for i in by_urgency if waits[i] or starts[i] or memory.has_room(i, turn))
        order.append(chosen)
        ready.remove(chosen)
        done[chosen] = True
        memory.run(chosen, turn)
        for j in users[chosen]:
            missing[j] -= 1
            if not missing[j]:
                ready.add(j)
    return order
