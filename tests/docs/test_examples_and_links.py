"""The examples in the docs run, and their links and test names resolve."""

import json
import re
import subprocess
import sys
from collections import Counter

import msgspec
import pytest

from stream_rater.batches.game_decoder import decode_games
from stream_rater.engine.config.toml_file import parse_configuration
from stream_rater.events.rating_changed import RatingChanged
from tests.support.paths import PROJECT_ROOT
from tests.support.polling import TIMEOUT_SECONDS, wait_until
from tests.support.worker_processes import Service

README_PATH, EVENTS_PAGE_PATH = PROJECT_ROOT / "README.md", PROJECT_ROOT / "docs" / "events.md"


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def test_readme_producer_and_subscriber_print_documented_output(broker, tmp_path):
    producer, subscriber = (
        [sys.executable, "-u", "-c", program.replace("127.0.0.1:9092", broker.address)]
        for program in extract_code_blocks(README_PATH, "python")
    )
    output_path = tmp_path / "output"
    with Service(broker.address, "", tmp_path) as service, output_path.open("w") as file:
        service.start_worker()
        subprocess.run(producer, check=True, timeout=TIMEOUT_SECONDS)
        with subprocess.Popen(subscriber, stdout=file) as subscriber_process:
            try:
                wait_until(lambda: output_path.read_text().count("\n") == 2, "two changes")
            finally:
                subscriber_process.kill()
    assert (
        sorted(output_path.read_text().splitlines())
        == extract_code_blocks(README_PATH, "text")[0].splitlines()
    )


def test_events_page_examples_are_valid():
    *game_blocks, change = extract_code_blocks(EVENTS_PAGE_PATH, "json")
    lines, ignored_field_counts = "".join(game_blocks).encode().splitlines(), Counter()
    assert decode_games(lines, None, ignored_field_counts).games.game_count == len(lines)
    assert not ignored_field_counts
    decoded = msgspec.json.decode(change, type=RatingChanged)
    assert msgspec.to_builtins(decoded) == json.loads(change)


def list_heading_anchors(page):
    """Return the anchor that GitHub generates for each heading of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "page",
    [*sorted(PROJECT_ROOT.glob("*.md")), *sorted(PROJECT_ROOT.glob("docs/*.md"))],
    ids=lambda page: page.name,
)
def test_page_has_no_broken_link(page):
    broken_links = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_heading_anchors(target)):
            broken_links.append(f"{path}#{anchor}")
    assert broken_links == []


def test_guarantees_page_names_only_existing_tests():
    page = (PROJECT_ROOT / "docs/guarantees.md").read_text()
    documented_names = set(re.findall(r"`(test_\w+)`", page))
    sources = "".join(path.read_text() for path in PROJECT_ROOT.glob("tests/**/test_*.py"))
    assert documented_names
    assert documented_names <= set(re.findall(r"^def (test_\w+)", sources, re.MULTILINE))


def test_pools_page_example_is_valid():
    (example,) = extract_code_blocks(PROJECT_ROOT / "docs/pools.md", "toml")
    settings = parse_configuration(example).get_pool_settings("club")
    assert list(settings.get_enabled_models()) == ["elo", "adaptive", "gentle"]
    assert settings.floor == 100
