"""The splats sample, run as a user would run it."""

import json
import subprocess

import numpy as np
import pytest


@pytest.fixture
def splats(decode_sample):
    def run(*arguments):
        command = [decode_sample.with_name("splats"), *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=300)

    return run


def read_picture(path):
    kind, size, levels, pixels = path.read_bytes().split(b"\n", 3)
    assert (kind, size, levels) == (b"P6", b"1920 1088", b"255")
    return np.frombuffer(pixels, np.uint8).reshape(1088, 1920, 3)


def test_a_frame_agrees_with_a_direct_blend_and_has_the_clouds_in_their_places(splats, device, tmp_path):
    picture = tmp_path / "clouds.ppm"
    report = json.loads(splats("--count", 3001, "--device", device, "--picture", picture, "--json").stdout)
    assert report["right"] is True
    assert report["device"] == device
    assert report["pairs"] > 3001

    pixels = read_picture(picture)
    # A red cloud lies at the origin, and a blue one at (-1.5, -0.8, 1), which is 7 from the camera.
    for x, y, channel in [(960, 544, 0), (660, 384, 2)]:
        colour = pixels[y - 20 : y + 20, x - 20 : x + 20].mean(axis=(0, 1))
        assert colour.argmax() == channel
        assert colour[channel] > 100


def test_no_gaussians_leave_the_picture_black(splats, device, tmp_path):
    picture = tmp_path / "nothing.ppm"
    assert splats("--count", 0, "--device", device, "--picture", picture).returncode == 0
    assert not read_picture(picture).any()


def test_the_kernel_compiles_without_spills(splats):
    result = splats("--count", 0, "--device", "cpu", "--check-architecture", 90)
    assert result.returncode == 0
    assert [line for line in result.stderr.splitlines() if "Compiling the kernel" not in line] == []


@pytest.mark.parametrize(
    ("arguments", "cause"), [(("--count", -1), "--count"), (("--count", 0, "--picture", "."), "Cannot write")]
)
def test_bad_input_gets_a_message_and_a_failure(splats, arguments, cause):
    result = splats("--device", "cpu", *arguments)
    assert result.returncode != 0
    assert cause in result.stderr
