"""The order in which a compiled graph runs its nodes, so that traffic overlaps with work."""

import heapq


def overlap(needs: list[set[int]], starts: list[bool], waits: list[bool]) -> list[int]:
    """A topological order: first what the next start needs, waits last, and otherwise the order given."""
    count = len(needs)
    users: list[list[int]] = [[] for _ in needs]
    feeds = [i if start else count for i, start in enumerate(starts)]
    for i in reversed(range(count)):
        for j in needs[i]:
            users[j].append(i)
            feeds[j] = min(feeds[j], feeds[i])

    def priority(i: int) -> tuple[bool, int, int]:
        return waits[i], feeds[i], i

    missing = [len(need) for need in needs]
    ready, order = sorted(priority(i) for i in range(count) if not missing[i]), []
    while ready:
        order.append(heapq.heappop(ready)[-1])
        for j in users[order[-1]]:
            missing[j] -= 1
            if not missing[j]:
                heapq.heappush(ready, priority(j))
    return order
