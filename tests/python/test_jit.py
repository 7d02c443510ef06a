"""`everkernel doctor` and `everkernel compile`, run as a user runs them."""

import everkernel
import pytest


def test_doctor_exits_with_0_when_the_jit_can_compile(command):
    output, _ = command.run("doctor")
    assert "passed with NVRTC" in output
    assert output.endswith("The JIT can compile.\n")


def test_doctor_names_a_wrong_setting_and_exits_with_1(command, tmp_path):
    command.environment["EVERKERNEL_CUDA_HOME"] = str(tmp_path / "größe")
    output, _ = command.run("doctor", "--architectures", "8.9", status=1)
    for fact in "sm_89", "größe is no folder", "Correct EVERKERNEL_CUDA_HOME":
        assert fact in output


def test_a_wrong_list_of_architectures_is_refused(command):
    assert '"ampere" is no GPU architecture' in command.refusal("compile", "--architectures", "80,ampere")


def test_kernels_compiled_ahead_serve_a_decoder_without_nvrtc(command, tiny_model, tmp_path, monkeypatch):
    command.environment["EVERKERNEL_CACHE_DIR"] = str(tmp_path / "made")
    _, errors = command.run("compile", "--model", tiny_model, "--architectures", "sm_86", "--trace", tmp_path / "t")
    assert "Compiling the kernel for sm_86" in errors

    monkeypatch.setenv("EVERKERNEL_CACHE_DIR", str((tmp_path / "made").rename(tmp_path / "carried")))
    # Another number of SMs and another size of cache than it was compiled with.
    runtime = everkernel.Runtime(compile_for=86, sms=84, nvrtc_home="none", trace_tasks=1)
    everkernel.Decoder(everkernel.Model.load(runtime, tiny_model), cache_tokens=64)
    assert runtime.kernel_report().from_cache
    # It finds the probe's kernel too, and has no GPU to measure.
    assert everkernel._native.read_bandwidth({"compile_for": 86, "nvrtc_home": "none"}) == 0
    with pytest.raises(everkernel.CompileError, match="not among those that were compiled ahead of time"):
        everkernel.Model.load(runtime, tiny_model, quantize="int4")
