"""The custom_task sample, and the guide that quotes it."""

import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", ["custom_task.cuh", "custom_task.cpp"])
def test_the_guide_quotes_the_whole_file(name):
    assert f"```cpp\n{(ROOT / 'samples' / name).read_text()}```" in (ROOT / "docs/tasks.md").read_text()


def test_the_sample_gets_the_right_result_from_any_folder(decode_sample, tmp_path):
    sample = decode_sample.with_name("custom_task")
    result = subprocess.run([sample], cwd=tmp_path, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("The result is right")
