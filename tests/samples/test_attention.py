"""A short run of the attention benchmark, which fails if a result is wrong."""

import subprocess


def test_prompts_that_end_inside_a_chunk_are_checked_and_timed(decode_sample):
    command = [decode_sample.parent / "benchmarks/attention", "--chunk", "64", "--contexts", "1,70"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr
    assert [line.split()[0] for line in result.stdout.splitlines()[1:]] == ["context", "1", "70"]
