"""Max-min fair division of a capacity."""

from collections.abc import Mapping


def allocate_fair_shares[Key](demands: Mapping[Key, float], capacity: float) -> dict[Key, float]:
    """Divide `capacity` equally among `demands`, and redistribute what a demand does not need.

    >>> allocate_fair_shares({"a": 1000, "b": 10, "c": 70}, 100)
    {'b': 10, 'c': 45.0, 'a': 45.0}
    """
    shares: dict[Key, float] = {}
    for key in sorted(demands, key=demands.__getitem__):
        shares[key] = min(demands[key], capacity / (len(demands) - len(shares)))
        capacity -= shares[key]
    return shares
