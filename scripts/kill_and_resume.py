"""SIGKILL a run at random moments, with checkpoints written without a break, and check that it resumes."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import asyncrl

FLAGS = ["--checkpoint.interval-s", "0.001", "--model.hidden", "256", "256", "--algorithm.epochs", "1"]


def train(run_dir, *flags):
    command = [sys.executable, "-m", "asyncrl", "train", "CartPole-v1", "--run-dir", run_dir, *FLAGS, *flags]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def launches(run_dir):
    return Path(run_dir, "events.jsonl").read_text().count('"run_start"')


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    with tempfile.TemporaryDirectory() as run_dir:
        assert train(run_dir, "--stop.env-steps", "1").wait() == 0
        version, in_a_save = 1, 0
        for _ in range(parser.parse_args().kills):
            process = train(run_dir, "--stop.env-steps", "1e9")
            launched = launches(run_dir)
            while process.poll() is None and launches(run_dir) == launched:
                time.sleep(0.01)
            time.sleep(random.uniform(0, 1))
            assert process.poll() is None, "the run ended by itself"
            process.kill()
            process.wait()
            for partial in Path(run_dir).glob("checkpoints/.*.partial"):
                in_a_save += partial.stat().st_mtime > time.time() - 0.5
            before, version = version, asyncrl.load_policy(run_dir).version
            assert version >= before
        assert train(run_dir, "--stop.seconds", "1").wait() == 0
        assert json.loads(Path(run_dir, "summary.json").read_text())["updates"] > version
        assert '"warning"' not in Path(run_dir, "events.jsonl").read_text()
    print(
        f"passed: resumed every time, up to update {version}; {in_a_save} kills came in the middle of a save"
    )


if __name__ == "__main__":
    main()
