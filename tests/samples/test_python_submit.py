"""A short run of the program that times Python's submits. It shows that it works, and nothing about speed."""

import subprocess
import sys
from pathlib import Path


def test_every_way_brings_its_camera_to_the_task():
    command = [sys.executable, Path(__file__).parents[2] / "samples/benchmarks/python_submit.py", "--batches", "2"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "the camera alone, as a list" in result.stdout
