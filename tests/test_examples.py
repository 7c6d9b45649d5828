import json
import re
import shlex
import signal
from pathlib import Path

import httpx
import pytest

from asyncrl import load_config
from asyncrl.cli.flags import config_from
from scripts.config_reference import current_page
from tests.conftest import ROOT, python, start

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The examples are run as they stand, except that no run is allowed more than two updates.
SHORTEN = """
import asyncrl, msgspec
asyncrl.Stop.resolved = lambda self: msgspec.structs.replace(self, env_steps=4096)
asyncrl.ReplaySettings.usual["warmup_steps"] = 4000, 4000
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_the_python_in_the_docs_runs(page):
    Path("example.py").write_text("\n".join([SHORTEN, *blocks(page, "python")]))
    result = python("example.py")
    assert result.returncode == 0, result.stderr
    assert result.stdout


@pytest.mark.parametrize("name", ["two_cartpoles", "self_play", "memory", "td3"])
def test_the_example_scripts_run(name):
    path = ROOT / "scripts/examples" / f"{name}.py"
    Path("example.py").write_text(SHORTEN + path.read_text().replace("games=500", "games=5"))
    result = python("example.py")
    assert (result.returncode, bool(result.stdout)) == (0, True), result.stderr


def test_the_configs_and_flags_in_the_docs_are_valid():
    configs = []
    for page in PAGES:
        for text in blocks(page, "toml"):
            Path("run.toml").write_text(text)
            configs.append(load_config("run.toml"))
    for line in (line for page in PAGES for text in blocks(page, "sh") for line in text.splitlines()):
        if match := re.search(r"asyncrl (?:train|check) (.*)", line):
            configs.append(
                config_from(
                    shlex.split(re.sub(r"--monitor|--leaks|--leak-steps \d+", "", match[1]), comments=True)
                )
            )
    assert len(configs) > 5


def test_the_config_reference_is_current():
    assert current_page() == (ROOT / "docs/config.md").read_text()


def test_the_service_trains_streams_serves_pauses_and_stops():
    service = start(ROOT / "scripts/examples/service.py", "--port", "0")
    try:
        url = next(
            match[0] for line in service.stderr if (match := re.search(r"http://127\.0\.0\.1:\d+", line))
        )
        with (
            httpx.Client(base_url=url, timeout=60, trust_env=False) as client,
            client.stream("GET", "/events") as stream,
        ):
            events = (json.loads(line[6:]) for line in stream.iter_lines() if line)
            progress = (event for event in events if event["type"] == "progress")
            assert next(progress)["env_steps"] > 0
            client.post("/pause").raise_for_status()
            paused = next(event for event in progress if event["paused"])
            answer = client.post("/act", json=[0, 0, 0, 0]).json()
            assert (answer["action"] in (0, 1), answer["version"] >= paused["updates"]) == (True, True)
            assert client.post("/act", json=[0]).status_code == 422
            client.post("/resume").raise_for_status()
            next(event for event in progress if event["updates"] > answer["version"])
            assert client.post("/stop").json()["stop_reason"] == "stopped"
            assert [event["type"] for event in events][-1] == "run_end"
            assert client.post("/act", json=[0, 0, 0, 0]).json()["version"] > answer["version"]
    finally:
        service.send_signal(signal.SIGINT)
        service.communicate()
