"""A simulated league of team games with known true effects of stats, maps, heroes and parties."""

import dataclasses
import math
import random

import numpy as np

POINTS_PER_LOGIT = 400 / math.log(10)
ROLES = "tank", "support", "carry"


@dataclasses.dataclass
class TeamLeague:
    """Random teams. A team's strength is its players' sum divided by √size. All are in logits.

    `kills` rises with skill, `deaths` falls, and `emotes` is noise. `wards` rises with a support's
    skill and falls with a carry's. A padder gains `kills`, and costs their team `padding_cost`.
    """

    fields: tuple[str, ...] = ()
    player_count: int = 300
    team_size: int = 3
    map_deviation: float = 0.0
    hero_deviation: float = 0.0
    familiarity: float = 0.0
    """The gain for twice the games with a hero."""
    party_advantages: dict[int, float] = dataclasses.field(default_factory=dict)
    padders: frozenset[int] = frozenset()
    padded_kills: float = 3.0
    padding_cost: float = 0.0
    seed: int = 0

    def __post_init__(self):
        generator = np.random.default_rng(self.seed)
        self.skills = generator.normal(0, 1, self.player_count)
        self.map_offsets = generator.normal(0, self.map_deviation, (self.player_count, 4))
        self.hero_effects = generator.normal(0, self.hero_deviation, 12)
        self._hero_counts = np.zeros((self.player_count, 12))
        self._random = random.Random(self.seed)

    def generate_games(self, game_count):
        return [self._generate_game(index) for index in range(game_count)]

    def _generate_game(self, index):
        rng, size = self._random, self.team_size
        players, map_index = rng.sample(range(self.player_count), 2 * size), rng.randrange(4)
        teams = [players[:size], players[size:]]
        optional = {"context": {"map": f"m{map_index}"}, "attributes": {}, "stats": {}}
        optional["parties"], strengths = [], []
        for team in teams:
            party_size = rng.choice([0, *self.party_advantages])
            optional["parties"] += [[f"p{player}" for player in team[:party_size]]][:party_size]
            strength = party_size * self.party_advantages.get(party_size, 0)
            for position, player in enumerate(team):
                strength += self._play(player, ROLES[position % 3], map_index, optional)
            strengths.append(strength / math.sqrt(size))
        first_wins = rng.random() < 1 / (1 + math.exp(strengths[1] - strengths[0]))
        return {
            "game_id": index,
            "day": index / 200,
            "teams": [[f"p{player}" for player in team] for team in teams],
            "result": "1-0" if first_wins else "0-1",
        } | {field: optional[field] for field in self.fields}

    def _play(self, player, role, map_index, optional):
        """Add the player's attributes and stats to `optional`, and return their strength."""
        rng, is_padder = self._random, player in self.padders
        skill = self.skills[player] + self.map_offsets[player, map_index]
        hero = (player + int(rng.expovariate(0.4))) % 12
        experience = math.log2(1 + self._hero_counts[player, hero])
        self._hero_counts[player, hero] += 1
        optional["attributes"][f"p{player}"] = {"role": role, "hero": f"h{hero}"}
        mean_kills = 10 + 8 * (role == "carry") + skill + self.padded_kills * is_padder
        optional["stats"][f"p{player}"] = {
            "kills": round(mean_kills + rng.gauss(0, 2), 1),
            "deaths": round(5000 - 500 * skill + rng.gauss(0, 1000)),
            "emotes": rng.randrange(9),
            "wards": round(skill * {"support": 1, "carry": -1}.get(role, 0) + rng.gauss(0, 1), 2),
        }
        strength = skill + self.hero_effects[hero] + self.familiarity * experience
        return strength - self.padding_cost * is_padder
