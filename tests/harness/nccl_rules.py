"""Replays the logs of strict mode as NCCL would run them, and lists what it would not survive.

Each rank runs its operations in one order, across groups too, and each blocks the next. Messages
between two ranks match by order. (Rule 7, one GPU for each rank, has no counterpart on gloo.)
"""

from collections import deque


def breaches(logs):
    """`logs[rank]` is that rank's entries. Deadlock counts only if every rank ran to its end."""
    found = [
        f"rank {rank}: {entry['message']}"
        for rank, log in enumerate(logs)
        for entry in log
        if entry["kind"] == "breach"
    ]
    queues = [deque(entry for entry in log if "group" in entry) for log in logs]
    complete = all(log and log[-1]["kind"] == "end" for log in logs)
    if complete:
        found += _partial_first_hops(queues)
    while any([_advance(rank, queues, found) for rank in range(len(queues))]):  # noqa: C419
        pass
    if complete and any(queues):
        stuck = {rank: queue[0] for rank, queue in enumerate(queues) if queue}
        found.append(f"rules 1 to 4: NCCL would deadlock, with these operations waiting: {stuck}")
    return found


def _partial_first_hops(queues):
    first = {}
    for rank, queue in enumerate(queues):
        for entry in queue:
            first.setdefault(tuple(entry["group"]), {}).setdefault(rank, entry["kind"])
    return [
        f"rule 3: batched sends open the group {members}, but not every rank takes part"
        for (_, *members), kinds in first.items()
        if "hop" in kinds.values() and any(kinds.get(rank) != "hop" for rank in members)
    ]


def _advance(rank, queues, found):
    """Complete what can be of this rank's current operation; return whether anything was."""
    if not queues[rank]:
        return False
    entry = queues[rank][0]

    def current(peer):
        other = queues[peer][0] if queues[peer] else {}
        return (
            other
            if (other.get("group"), other.get("kind")) == (entry["group"], entry["kind"])
            else None
        )

    if entry["kind"] == "collective":
        members = entry["group"][1:]
        if not all(map(current, members)):
            return False
        contents = {queues[member].popleft()["content"] for member in members}
        if len(contents) > 1:
            found.append(f"rule 4: ranks {members} meet in {sorted(contents)}")
        return True

    moved = False
    for send in list(entry["sends"]):
        receives = (current(send[0]) or {}).get("receives", [])
        if receive := next((receive for receive in receives if receive[0] == rank), None):
            if send[1] != receive[1]:
                found.append(f"rule 4: rank {rank} sends {send[1]}; {send[0]} expects {receive[1]}")
            if send[2] != receive[2]:
                found.append(f"rule 2: ranks {rank} and {send[0]} rely on tags to match messages")
            entry["sends"].remove(send)
            receives.remove(receive)
            moved = True
    if not entry["sends"] and not entry["receives"]:
        queues[rank].popleft()
        return True
    return moved
