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
def test_keys_alone_come_out_sorted(sort, device, count):
    report = json.loads(sort("--keys-only", "--count", count, "--device", device, "--json").stdout)
    assert report["sorted"] is True
    assert report["items_sorted"] == count
    assert report["device"] == device
    assert report["median_us"] > 0


def test_a_frame_culls_sorts_and_draws(sort, device, tmp_path):
    picture = tmp_path / "knot.ppm"
    report = json.loads(sort("--count", 10001, "--device", device, "--picture", picture, "--json").stdout)
    assert report["sorted"] is True
    assert 5000 < report["items_sorted"] < 10001

    kind, size, levels, pixels = picture.read_bytes().split(b"\n", 3)
    assert (kind, size, levels, len(pixels)) == (b"P6", b"720 480", b"255", 720 * 480 * 3)
    assert 0.5 < pixels.count(0) / len(pixels) < 0.9


def test_the_frames_kernel_compiles_without_spills(sort):
    result = sort("--count", 10, "--device", "cpu", "--check-architecture", 90)
    assert result.returncode == 0
    assert [line for line in result.stderr.splitlines() if "Compiling the kernel" not in line] == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(("--count", -1), "--count"), (("--count", 2**32), "fewer than 2^32"), (("--picture", "."), "Cannot write")],
)
def test_bad_input_gets_a_message_and_a_failure(sort, arguments, cause):
    result = sort("--device", "cpu", *arguments, *(() if "--count" in arguments else ("--count", 10)))
    assert result.returncode != 0
    assert cause in result.stderr
