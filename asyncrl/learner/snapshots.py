"""The pool of opponents for self-play."""

from asyncrl.policies.weights import SNAPSHOT_MARK, Weights


def with_snapshot(
    weights: dict[str, Weights], names: list[str], version: int, pool_size: int
) -> dict[str, Weights]:
    """Add a snapshot of these policies. If the pool is full, the one whose neighbours are closest leaves.

    So the pool stays spread over the whole run, and the policy cannot forget how to beat its early selves.
    """
    weights = weights | {f"{name}{SNAPSHOT_MARK}{version}": weights[name] for name in names}
    versions = sorted({int(name.partition(SNAPSHOT_MARK)[2]) for name in weights if SNAPSHOT_MARK in name})
    while len(versions) > pool_size:
        _, place = min((versions[i + 1] - versions[i - 1], i) for i in range(1, len(versions) - 1))
        leaving = f"{SNAPSHOT_MARK}{versions.pop(place)}"
        weights = {name: kept for name, kept in weights.items() if not name.endswith(leaving)}
    return weights
