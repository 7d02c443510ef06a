"""The sort sample, run as a user would run it."""

import json
import subprocess

import pytest


@pytest.fixture
def sort(decode_sample):
    def run(*arguments):
        return subprocess.run([decode_sample.with_name("sort"), *map(str, arguments)], capture_output=True, text=True)

    return run


@pytest.mark.parametrize("count", [0, 10001])
def test_keys_come_out_sorted(sort, device, count):
    report = json.loads(sort("--count", count, "--device", device, "--json").stdout)
    assert report["sorted"] is True
    assert report["count"] == count
    assert report["device"] == device
    assert report["median_us"] > 0


def test_a_bad_count_gets_a_message_and_a_failure(sort):
    result = sort("--device", "cpu", "--count", -1)
    assert result.returncode != 0
    assert "--count" in result.stderr
