"""Hypothesis strategies for the values of input records, and for the archive of a rebuilt pool.

Ids come from small sets, so that the games and the commands of one example refer to each other.
"""

import base64
import codecs
import json
import math
from datetime import timedelta

import numpy as np
from hypothesis import strategies as st

from stream_rater.events.game_finished import MAX_ID_LENGTH
from stream_rater.events.rating_range import MAX_INPUT_RATING
from stream_rater.events.timestamps import EPOCH
from stream_rater.models.kernels.model_input import MAX_FULLY_PAIRED_SIDES
from tests.fuzz.feature_generators import generate_feature_fields
from tests.support.event_factories import DAY_MS, START_MS
from tests.support.mutations import EDGE_CASE_VALUES, mutate_bytes, mutate_json
from tests.support.rebuild_archives import (
    list_fields,
    read_members,
    read_tables,
    write_members,
    write_tables,
)

ODD_IDS = [7, -(2**63), "\x00", '"\\\n', "é", "e\u0301", "\u202e\ufeff", "😀" * MAX_ID_LENGTH]
PLAYER_IDS = ["p0", "p1", "p2", "p3", *ODD_IDS]
GAME_IDS = [*(f"g{index}" for index in range(40)), *ODD_IDS]
SEASON_NAMES = ["spring", "\x00"]
MODEL_NAMES = ["adaptive", "elo", "glicko", "glicko2"]


def select_weighted(*weights_and_strategies):
    """Return a strategy that draws from each strategy in proportion to its integer weight."""
    strategies = [strategy for weight, strategy in weights_and_strategies for _ in range(weight)]
    return st.sampled_from(strategies).flatmap(lambda strategy: strategy)


def generate_numbers(minimum, maximum, *typical_values):
    """Return a strategy for the floats of a range, which prefers its ends and `typical_values`."""
    return st.sampled_from([*typical_values, minimum, maximum]) | st.floats(minimum, maximum)


def format_timestamp(milliseconds, template):
    timestamp = EPOCH + timedelta(milliseconds=milliseconds)
    return template.format(timestamp=timestamp, ms=milliseconds, seconds=milliseconds / 1000)


players = st.sampled_from(PLAYER_IDS[:4]) | st.sampled_from(PLAYER_IDS)
pools = st.sampled_from(["default"] * 30 + ODD_IDS)
ratings = generate_numbers(-MAX_INPUT_RATING, MAX_INPUT_RATING, 1500, 0, 2400, 5e-324)
deviations = generate_numbers(5e-324, 10_000, 60)
recent_milliseconds = st.integers(START_MS - 100 * DAY_MS, START_MS + 100 * DAY_MS)
timestamp_templates = st.sampled_from(
    [
        "{timestamp:%FT%T.%f}Z",
        "{timestamp:%F %T}+05",
        "{timestamp:%FT%T}-23:59",
        "{ms}",
        "{seconds}",
    ]
)
timestamps = select_weighted(
    (8, recent_milliseconds),
    (2, st.builds(format_timestamp, recent_milliseconds, timestamp_templates)),
    (1, recent_milliseconds.map(lambda milliseconds: milliseconds / 1000)),
    (1, generate_numbers(-1e15, 1e15, 0, -62135596800000, 253370764800000, 1e9, 1e11, 1e12)),
    (1, st.datetimes().map(lambda timestamp: f"{timestamp.isoformat()}Z")),
)
json_values = st.recursive(
    st.sampled_from([*EDGE_CASE_VALUES, "\ud800", math.nan, 10**400])
    | st.floats()
    | st.text(max_size=30),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.text(), children),
    max_leaves=4,
)


@st.composite
def generate_games(draw):
    """Draw a game that is valid, except perhaps for its timestamp, shares or features."""
    player_ids = draw(st.permutations(PLAYER_IDS))[: draw(st.sampled_from([2, 2, 2, 3, 5, 12]))]
    if len(player_ids) == len(PLAYER_IDS) and draw(st.booleans()):
        player_ids += [f"extra {index}" for index in range(MAX_FULLY_PAIRED_SIDES)]
    side_count = draw(st.just(len(player_ids)) | st.integers(2, len(player_ids)))
    keys = st.sampled_from(list(map(str, player_ids)))

    def generate_side_values(values):
        cycles = st.lists(values, min_size=2, max_size=5)
        return cycles.map(lambda cycle: (cycle * side_count)[:side_count])

    game = {"game_id": draw(st.sampled_from(GAME_IDS)), "finished_at": draw(timestamps)}
    if side_count == len(player_ids):
        game["players"] = player_ids
    else:
        game["teams"] = [player_ids[side::side_count] for side in range(side_count)]
    if side_count == 2:
        game["result"] = draw(st.sampled_from(["1-0", "0-1", "1/2-1/2"]))
    else:
        game["ranks"] = draw(generate_side_values(st.sampled_from([1, 2, 3, -(2**31), 2**31 - 1])))
    optional_fields = {
        "pool": pools,
        "scores": generate_side_values(generate_numbers(-1e15, 1e15, 0, 1, 1e-160)),
        "prior_ratings": st.dictionaries(keys, ratings, max_size=3),
        "shares": st.dictionaries(keys, generate_numbers(0, 1, 5e-324, 1e-45, 1e-20), max_size=3),
        "rated": st.sampled_from([True, True, False, None]),
        "neutral": st.booleans(),
        "rate_if_late": st.booleans(),
        **generate_feature_fields([player_ids[side::side_count] for side in range(side_count)]),
    }
    return game | draw(st.fixed_dictionaries({}, optional=optional_fields))


imported_players = st.fixed_dictionaries(
    {"player": players, "rating": ratings},
    optional={
        "deviation": deviations,
        "games": st.sampled_from([0, 1, 10**9]),
        "peak": ratings,
        "last_game_at": timestamps,
    },
)
rebuild_ids = st.just("r")
# The required fields and the optional fields of each command type.
COMMAND_FIELDS = [
    ("set", {"player": players, "rating": ratings}, {"deviation": deviations, "peak": ratings}),
    ("adjust", {"player": players, "points": ratings}, {}),
    ("fix", {"player": players, "rating": ratings}, {}),
    ("unfix", {"player": players}, {}),
    (
        "import",
        {"players": st.lists(imported_players, min_size=1, max_size=4)},
        {"overwrite": st.booleans()},
    ),
    ("void", {"game_ids": st.lists(st.sampled_from(GAME_IDS), min_size=1, max_size=9)}, {}),
    ("void", {"since": timestamps}, {"until": timestamps, "dry_run": st.booleans()}),
    ("ban", {"player": players}, {"since": timestamps, "dry_run": st.booleans()}),
    ("unban", {"player": players}, {}),
    ("forget", {"player": players}, {}),
    (
        "season",
        {"ending": st.sampled_from(SEASON_NAMES)},
        {"pull": generate_numbers(0, 1), "middle": ratings, "widen": generate_numbers(0, 10_000)},
    ),
    ("promote", {"model": st.sampled_from(MODEL_NAMES)}, {}),
    ("delete-pool", {}, {"dry_run": st.booleans()}),
    ("resume", {"offset": st.sampled_from([0, 2**63 - 1])}, {"skip": st.booleans()}),
    ("rebuild-begin", {"command_id": rebuild_ids}, {}),
    (
        "rebuild-part",
        {
            "rebuild": rebuild_ids,
            "number": st.integers(0, 1),
            "data": st.binary().map(lambda data: base64.b64encode(data).decode()),
        },
        {},
    ),
    ("rebuild-switch", {"rebuild": rebuild_ids, "parts": st.integers(1, 2)}, {}),
    ("rebuild-abandon", {"rebuild": rebuild_ids}, {}),
]
common_command_fields = {
    "command_id": st.sampled_from([f"command {index}" for index in range(200)] + ["\x00"]),
    "pool": pools,
    "asked_by": st.just("a test"),
    "why": st.sampled_from(["a test reason", "\x00" * 2000]),
}
commands = st.one_of(
    st.fixed_dictionaries(
        {"type": st.just(command_type)} | common_command_fields | required, optional=optional
    )
    for command_type, required, optional in COMMAND_FIELDS
)
games = generate_games()


_SENDER_VALUES = [None, "", [], "null", "1e99", "-0", "1" * 30, "\ud800", math.nan, 10**400, False]
_SENDER_TIMESTAMPS = [
    *(10**8, 10**10 - 0.0001, 10**10, 365 * DAY_MS, -365 * DAY_MS - 1, -58_979_923_200_000),
    *("0101-01-01T00:00:00+23:59", "1970-01-01T00:01:00.5+00:01", "1970-01-20T16:13:20+00:01"),
    *("9999-12-31 23:59:59-23", "2023-01-01 00:00:00+23:59:59", "2023-01-01 24:00:00 UTC"),
    *("1969-12-31T23:59:59.9999999Z", "1969-12-31 00:00:00+00:00:01", "2023-02-30 00:00:00+99"),
]


def mutate_like_sender(rng, value):
    """Return `value` with a respelled key, a number as a string, or an unset or odd value."""
    if isinstance(value, list) and value:
        index = rng.randrange(len(value))
        return [*value[:index], mutate_like_sender(rng, value[index]), *value[index + 1 :]]
    if not isinstance(value, dict) or not value:
        return rng.choice([str(value), str(value), rng.choice(_SENDER_VALUES)])
    name = rng.choice(list(value))
    other_fields = {key: item for key, item in value.items() if key != name}
    spelling = rng.choice([name.title().replace("_", ""), f"is_{name}", f"{name}\ud800", "extra_0"])
    return rng.choice([
        value | {name: mutate_like_sender(rng, value[name])},
        value | {rng.choice(["ranks", "result", "pool", "Rated"]): rng.choice(_SENDER_VALUES)},
        value | {"since" if "type" in value else "finished_at": rng.choice(_SENDER_TIMESTAMPS)},
        rng.choice([value, other_fields]) | {spelling: value[name]},
    ])  # fmt: skip


def encode_mutated_event(rng, event):
    """Return `event` as a record value, with up to one mutation in each layer of its encoding."""
    for mutate_event, probability in ((mutate_like_sender, 0.5), (mutate_json, 0.2)):
        if rng.random() < probability:
            event = mutate_event(rng, event)
    value = json.dumps(event, ensure_ascii=rng.random() < 0.5).encode(errors="surrogatepass")
    if rng.random() < 0.2:
        value = rng.choice([
            codecs.BOM_UTF8 + value,
            bytes(5) + value,
            b"\x01" * 17 + value,
            b'{"specversion": "1.0", "data": %b}' % value,
            b'{"specversion": "1.0", "data_base64": "%b"}' % base64.b64encode(value),
        ])  # fmt: skip
    return mutate_bytes(rng, value) if rng.random() < 0.2 else value


@st.composite
def generate_record_values(draw, events):
    """Draw a record value: one of `events`, perhaps mutated or in an envelope, or raw bytes."""
    event = draw(events)
    match draw(st.sampled_from(["valid"] * 7 + ["mutated"] * 4 + ["field", "raw"])):
        case "raw":
            return draw(st.none() | st.binary() | st.sampled_from([b"[" * 5000, b'{"a":' * 5000]))
        case "mutated":
            return encode_mutated_event(draw(st.randoms(use_true_random=True)), event)
        case "field":
            names = st.sampled_from([*event, "pool", "ranks", "teams", "gameId", "specversion"])
            event = event | {draw(names | st.text(max_size=20)): draw(json_values)}
    return json.dumps(event).encode()


game_values = generate_record_values(games)
command_values = generate_record_values(commands)

configurations = st.builds(
    "defaults.model = '{}'\ndefaults.shadows = {}\ndefaults.remembered_games = {}\n{}".format,
    st.sampled_from(MODEL_NAMES),
    st.just(MODEL_NAMES),
    st.sampled_from([1000, 1, 5]),
    st.sampled_from(["", "max_pools = 2", "defaults.floor = 1400\ndefaults.neutral = false"]),
)

# The limits of the valid ranges are powers of ten, so these values are just within some of them.
_MAGNITUDES = [0, 1, 2, 5e-324, *(10.0**power for power in (-30, -15, -3, -1, 1, 6, 7, 9, 18, 300))]
_FLOATS = [*_MAGNITUDES, *(-value for value in _MAGNITUDES), math.nan, math.inf, -math.inf]


def mutate_table_values(rng, tables):
    """Set one element, or all elements, of one field of one of `tables` to an extreme value."""
    fields = [values for table in tables.values() for values in list_fields(table).values()]
    values = rng.choice([values for values in fields if values.size])
    if values.dtype.kind == "f":
        value = rng.choice(_FLOATS)
    else:
        limits = np.iinfo(values.dtype)
        value = rng.choice([0, 1, 2, 3, -1, -2, 10**6, 10**9, 10**17, limits.min, limits.max])
        value = min(max(value, limits.min), limits.max)
    with np.errstate(over="ignore"):
        values.flat[rng.choice([slice(None), rng.randrange(values.size)])] = value


def mutate_archive(rng, data):
    """Return the archive `data` with a fault in its zip format, a member, or its tables."""
    layer = rng.choice(["zip", "member", "manifest", "table"] + ["values"] * 6)
    if layer == "zip":  # The central directory is at the end.
        offset = rng.choice([0, len(data) - 1000, len(data) - 60])
        return data[:offset] + mutate_bytes(rng, data[offset:])
    if layer == "member":  # The CRC is valid, so that the `.npy` header is parsed.
        members = list(read_members(data).items())
        name, content = members.pop(rng.randrange(len(members)))
        content = mutate_bytes(rng, content[:128]) + content[128:]
        return write_members(members + [(name, content)] * rng.choice([1, 1, 1, 0, 2]))
    manifest, tables = read_tables(data)
    if layer == "manifest":
        manifest = mutate_json(rng, manifest)
    elif layer == "table":
        table = tables[name := rng.choice(list(tables))]
        tables[name] = rng.choice([
            table[:0], table[1:], table[::-1], table.repeat(2), table[:, None],
            table.view(np.uint8), table.byteswap(), np.zeros_like(table),
            rng.choice(list(tables.values())),
        ])  # fmt: skip
    else:
        for _ in range(rng.choice([1, 1, 2, 3])):
            mutate_table_values(rng, tables)
    return write_tables(manifest, tables)
