"""Hypothesis strategies for a game's `context`, `attributes`, `stats` and `parties`."""

from hypothesis import strategies as st

_names = st.sampled_from(["map", "role", "kills", "deaths", "\x00", '"é😀', "k" * 64])
_texts = _names | st.integers(-1, 3) | st.booleans() | st.just("")
_numbers = st.sampled_from([0, 1, 7, 1e-45, 3.4e38, -3.4e38, True]) | st.floats(-3.4e38, 3.4e38)
_malformed_keys = st.sampled_from(["", "k" * 65, "nobody"])
_malformed_values = st.sampled_from([None, "x" * 65, 1.5, 1e39, 10**400, [], [["]"]], {"a": {}}])
_oversized_objects = st.just(dict.fromkeys(map(str, range(70)), 1))


def _replace_rarely(values, replacements=_malformed_values):
    return st.integers(0, 7).flatmap(lambda index: replacements if index == 7 else values)


def _generate_objects(keys, values):
    objects = st.dictionaries(
        _replace_rarely(keys, _malformed_keys), _replace_rarely(values), min_size=1, max_size=4
    )
    return _replace_rarely(objects, _malformed_values | _oversized_objects)


def generate_feature_fields(teams):
    """Return a strategy for each field of a game of `teams`. Any part may be malformed."""
    player_ids = [player_id for team in teams for player_id in team]
    keys = st.sampled_from(list(map(str, player_ids)))
    parties = st.sampled_from([*teams, *(team[:2] for team in teams), player_ids[::2]])
    return {
        "context": _generate_objects(_names, _texts),
        "attributes": _generate_objects(keys, _generate_objects(_names, _texts)),
        "stats": _generate_objects(keys, _generate_objects(_names, _numbers)),
        "parties": _replace_rarely(st.lists(_replace_rarely(parties), max_size=3)),
    }
