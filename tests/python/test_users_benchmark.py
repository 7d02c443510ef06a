"""The benchmark of several users on a tiny model. It shows that the program works, and nothing about speed."""

import subprocess
import sys
from pathlib import Path

PROGRAM = Path(__file__).parents[2] / "samples/benchmarks/users.py"


def test_every_row_has_a_time(saved_tiny_model):
    sizes = ["--long", "150", "--new-tokens", "4", "--scored", "40", "--trials", "1"]
    command = [sys.executable, PROGRAM, "--model", saved_tiny_model, *sizes]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr
    rows = {line[:62].strip(): [float(word) for word in line[62:].split()] for line in result.stdout.splitlines()[1:]}
    assert len(rows) == 11
    assert all(numbers[0] > 0 for numbers in rows.values())
    assert len(rows["a prompt, scored"]) == 3
