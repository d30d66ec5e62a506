"""The order in which a compiled graph runs its nodes, so that traffic overlaps with work."""

AHEAD_BYTES = 1 << 22
"""Work that runs before its turn may hold so many bytes, or twice the graph's largest result if that is more.

Without a bound, the first wait of a backward graph would be filled with everything that the graph recomputes.
"""


def overlap(needs: list[set[int]], starts: list[bool], waits: list[bool], sizes: list[int]) -> list[int]:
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
    turn, room = 0, max(AHEAD_BYTES, 2 * max(sizes, default=0))
    while ready:
        while turn < count and (done[turn] or waits[turn]):
            room += 0 if waits[turn] else sizes[turn]
            turn += 1
        allowed = (i for i in ready if i == turn or waits[i] or starts[i] or sizes[i] <= room)
        chosen = min(allowed, key=lambda i: (waits[i], feeds[i], i))
        order.append(chosen)
        ready.remove(chosen)
        done[chosen], room = True, room - (0 if waits[chosen] else sizes[chosen])
        for j in users[chosen]:
            missing[j] -= 1
            if not missing[j]:
                ready.add(j)
    return order
