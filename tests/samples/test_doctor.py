"""samples/doctor"""

import os
import subprocess


def doctor(decode_sample, *words, **variables):
    command = [decode_sample.with_name("doctor"), *words]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=300)


def test_a_sound_machine_compiles_and_exits_with_0(decode_sample, tmp_path):
    result = doctor(decode_sample, EVERKERNEL_CACHE_DIR=str(tmp_path))
    assert result.returncode == 0, result.stdout
    for fact in "Driver", "GPU", "headers of CUDA", "CCCL", " taken\n", str(tmp_path), "passed with NVRTC":
        assert fact in result.stdout
    assert "To fix" not in result.stdout
    assert not list(tmp_path.iterdir())


def test_a_wrong_setting_is_named_for_each_architecture(decode_sample, tmp_path):
    result = doctor(decode_sample, "--architectures", "80;sm_120", EVERKERNEL_CUDA_HOME=str(tmp_path))
    assert result.returncode == 1
    assert result.stdout.count(f"{tmp_path} has no NVRTC") == result.stdout.count("Correct EVERKERNEL_CUDA_HOME") == 2
    assert "sm_120" in result.stdout


def test_a_wrong_list_is_refused(decode_sample):
    result = doctor(decode_sample, "--architectures", "hopper")
    assert (result.returncode, result.stdout) == (2, "")
    assert '"hopper" is no GPU architecture' in result.stderr
