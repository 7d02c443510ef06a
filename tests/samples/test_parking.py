"""A short run of the program that races submits against parking."""

import subprocess


def test_each_submit_runs_once_and_in_order(decode_sample):
    command = [decode_sample.parent / "benchmarks/parking", "--submits", "3000"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "3000 submits" in result.stdout
    assert "0 lost, 0 run twice, 0 out of order" in result.stdout
