"""The suite of benchmarks on a tiny model. It shows that the suite works, and nothing about speed."""

import dataclasses
import json
import os
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from transformers import AutoModelForCausalLM, MixtralConfig

sys.path.insert(0, str(Path(__file__).parents[2] / "samples/benchmarks"))
from suite import torch_peers, torch_sampler
from suite.__main__ import main
from suite.plan import LLAMA_3_2_1B, QWEN3_8B, Plan, Workload, first_tokens, steps
from suite.programs import Command, Programs
from suite.results import BenchmarkError
from suite.sections import warming_commands
from suite.workloads import prompt_flops

SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 300}
CONFIG = LLAMA_3_2_1B | SHAPE | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
KV_BYTES_PER_TOKEN = 2 * 2 * 2 * 16 * 2  # Layers, keys and values, heads, their size, and bf16.
COMPILED = "torch.compile in a CUDA graph"


def variants(workload, options):
    return tuple(dataclasses.replace(workload, name=each, options=each) for each in options)


def table_rows(text):
    """Of all tables, by their first cell."""
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("| ")]
    return {cells[0]: cells[1:] for cells in lines}


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    peers = torch_peers.TorchPeers(CONFIG, tmp_path_factory.mktemp("preset"))
    peers.save_checkpoint()
    model = str(peers.checkpoint)
    options = ["--top-p 0.9", "--lock-step logits", "--batch 3", "--time-draft 4"]
    tiny = Workload("tiny", model, prompt_length=5, new_tokens=4)
    return dataclasses.replace(
        Plan("tiny", CONFIG, model, 6, 5, (6, 40), variants(tiny, options), (2,)),
        widths=(*steps(tiny, 1, 3), dataclasses.replace(tiny, name="other", quantize="fp8")),
        prompts=(*first_tokens(tiny, 40),),
        compression=(*steps(tiny, 3), *first_tokens(tiny, 40)),
        vllm_preset=model,
        vllm_config=CONFIG,
    )


@pytest.fixture(scope="module")
def probed(decode_sample):
    return Programs(decode_sample.parents[1]).device()


@pytest.fixture
def run(decode_sample, plan, probed, tmp_path, monkeypatch):
    """Returns the exit status and the sections."""
    # torch.compile, doctor's compile and probing the bandwidth for each run would take most of these tests' time.
    monkeypatch.setattr(Programs, "device", lambda self: probed)
    monkeypatch.setattr("suite.measure.BANDWIDTH", Command("decoding", ["--trials", "0"], []))
    monkeypatch.setattr(torch_peers.Compiler, "__call__", lambda self, function: function)
    monkeypatch.setattr(Programs, "versions", lambda self: {})

    def run(*arguments, build=decode_sample.parents[1], plan=plan):
        output = tmp_path / "results.json"
        status = main(["run", "--build", str(build), "--output", str(output), "--sections", *arguments], plan)
        return status, json.loads(output.read_text())["sections"]

    return run


def test_every_side_is_timed_and_drawn(run, plan, tmp_path, capsys):
    status, sections = run("decode", "first-token", "workloads", "sampling")
    assert status == 0, capsys.readouterr().err
    assert [len(section["rows"]) for section in sections.values()] == [1, 2, 4, 9]
    for section in sections.values():
        for row in section["rows"]:
            assert all(side["us"] > 0 for side in [row, *row.get("peers", {}).values()])
    (decode,) = sections["decode"]["rows"]
    assert list(decode["peers"]) == [COMPILED, "transformers' generate"]
    assert 0 < decode["logits_rms_error"] <= 2 * decode["transformers_bf16_rms_error"]

    capsys.readouterr()
    assert main(["report", str(tmp_path / "results.json"), "--charts", str(tmp_path)], plan) == 0
    assert f"| {COMPILED} |" in capsys.readouterr().out
    assert COMPILED in ElementTree.parse(tmp_path / "decode.svg").getroot().itertext()
    assert "--batch 3" in ElementTree.parse(tmp_path / "efficiency.svg").getroot().itertext()


def test_wrong_logits_of_ours_get_no_time(run, monkeypatch, capsys):
    save = torch_peers.TorchPeers.save_checkpoint

    def save_another(self):
        save(self)
        for model in (self.model, self.exact_model):
            model.model.layers[1].mlp.down_proj.weight.neg_()

    monkeypatch.setattr(torch_peers.TorchPeers, "save_checkpoint", save_another)
    status, sections = run("decode")
    (row,) = sections["decode"]["rows"]
    assert status == 1
    assert "us" not in row
    assert "The logits are wrong" in row["error"]
    assert "us" in row["peers"][COMPILED]
    assert "| everkernel | refused |" in capsys.readouterr().out


def test_a_wrong_peer_gets_no_time(run, monkeypatch):
    monkeypatch.setattr("suite.torch_llama.silu", torch.relu)
    status, sections = run("decode")
    (row,) = sections["decode"]["rows"]
    assert status == 1
    assert list(row["peers"][COMPILED]) == ["error"]
    assert "us" in row


def test_a_failing_workload_spares_the_others(run, plan):
    workloads = (Workload("absent", "no-such-model"), plan.workloads[0])
    status, sections = run("workloads", plan=dataclasses.replace(plan, workloads=workloads))
    absent, present = sections["workloads"]["rows"]
    assert status == 1
    assert "no-such-model" in absent["error"]
    assert "us" in present


def test_requests_with_their_own_prompts_decode_together_and_read_them_all(run, plan):
    shared = Workload("shared", plan.preset, "--batch 3 --chunk-size 32", prompt_length=100, new_tokens=6)
    own = dataclasses.replace(shared, name="own", options="--chunk-size 32", requests=3)
    status, sections = run("workloads", plan=dataclasses.replace(plan, workloads=(shared, own)))
    shared_row, own_row = sections["workloads"]["rows"]
    assert status == 0
    # The chunks of the prompts, and then one step for each token of all three.
    assert (shared_row["steps"], own_row["steps"]) == (4 + 6, 10 + 6)
    assert own_row["step_bytes"] - shared_row["step_bytes"] == 2 * 100 * KV_BYTES_PER_TOKEN


def test_a_workload_does_not_inherit_the_width_of_the_one_before(run, plan):
    options = ["--batch 4 --max-running 2", "--batch 4", "--batch 40"]
    status, sections = run("workloads", plan=dataclasses.replace(plan, workloads=variants(plan.widths[0], options)))
    assert status == 0
    assert [row["steps"] for row in sections["workloads"]["rows"]] == [1 + 2 * 4, 1 + 4, 1 + 4]


def test_sections_share_loads_and_timings_and_are_written_as_they_come(run, plan, tmp_path, monkeypatch, capsys):
    processes, decoding = [], Programs.decoding

    def record(self, workloads, trials):
        processes.append((len(workloads), (tmp_path / "results.json").read_text().count('"logits_digest"')))
        return decoding(self, workloads, trials)

    monkeypatch.setattr(Programs, "decoding", record)
    status, sections = run("widths", "prompts", "compression", "--no-vllm")
    assert status == 0
    # Compressed, FP8 and plain. Two of the first process's results stand in two tables.
    assert processes == [(3, 0), (1, 5), (2, 6)]
    (_, wide, _), (prompt,), (step, first) = (section["rows"] for section in sections.values())
    assert (step["us"], first["us"]) == (wide["us"], prompt["us"])
    assert wide["efficiency"] == pytest.approx(wide["floor_us"] / wide["us"], rel=1e-4)
    assert "efficiency" not in prompt
    plain = step["peers"]["--compress off"]
    assert "--compress off" in plain["arguments"]
    assert step["same_logits"]
    assert step["logits_digest"] != first["logits_digest"]
    assert table_rows(capsys.readouterr().out)["tiny, 3 requests"][4] == f"{step['us'] / plain['us']:.3f}"


def test_the_floor_of_a_model_with_experts_has_only_those_that_a_step_read(run, plan, tmp_path, capsys):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(MixtralConfig(**SHAPE, **heads), dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "sparse")
    sparse = Workload("sparse", str(tmp_path / "sparse"), compress="off", prompt_length=5, new_tokens=4)
    families = (*steps(sparse, 1, 3), *first_tokens(sparse, 40), plan.widths[0])
    status, sections = run("families", plan=dataclasses.replace(plan, families=families))
    assert status == 0, capsys.readouterr().err
    one, three, first, dense = sections["families"]["rows"]
    assert 2 < three["experts_read"] <= 6
    more_experts = 2 * (three["experts_read"] - 2) * 2 * (2 * 96 * 64 + 64 * 128)  # A row of 96 is padded to 128.
    assert 0 < three["step_bytes"] - one["step_bytes"] - more_experts < 3 * 9 * KV_BYTES_PER_TOKEN

    table = table_rows(capsys.readouterr().out)
    assert table[one["name"]][2:] == [f"{one['efficiency']:.1%}", "2.0 of 8"]
    assert table[first["name"]][1:] == ["", "", ""]
    assert table[dense["name"]][3] == ""


def test_presets_that_fill_the_card_do_not_compile_beside_others():
    warmed = [command.workloads[0][1] for command in warming_commands(Plan(), ["families"])]
    assert warmed == ["gpt-oss-20b", "qwen3.5-0.8b", "qwen3.5-9b"]


def test_a_checkpoint_is_timed_and_loaded_with_and_without_compression(run, plan, tmp_path, capsys):
    peers = torch_peers.TorchPeers(CONFIG | {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}, tmp_path)
    peers.save_checkpoint()
    arguments = ["compression", "loading", "--checkpoints", str(peers.checkpoint)]
    status, sections = run(*arguments, plan=dataclasses.replace(plan, compression=()))
    assert status == 0
    (step,), (load, _) = (section["rows"] for section in sections.values())
    assert step["name"] == load["name"] == "checkpoint"
    assert step["same_logits"]
    plain = load["peers"]["--compress off"]
    *_, share, bits = table_rows(capsys.readouterr().out)["checkpoint"]
    assert share == f"{load['us'] / plain['us']:.3f}"
    assert 12 <= float(bits) < 15


@pytest.mark.parametrize("option", ["--checkpoints", "--vllm-python"])
def test_a_wrong_path_is_refused_at_once(option, decode_sample, tmp_path, capsys):
    words = ["run", "--build", str(decode_sample.parents[1]), "--output", str(tmp_path / "results.json")]
    assert main([*words, option, str(tmp_path / "absent")], Plan()) == 1
    assert "absent" in capsys.readouterr().err
    assert not (tmp_path / "results.json").exists()


@pytest.mark.parametrize(("ending", "message"), [("os.abort()", "status -6"), ("time.sleep(600)", "more than 5 s")])
def test_a_program_that_crashes_or_hangs_loses_only_that_workload(ending, message, tmp_path):
    program = tmp_path / "samples/benchmarks/decoding"
    program.parent.mkdir(parents=True)
    program.write_text(
        f"#!{sys.executable}\nimport json, os, sys, time\nfor (us,) in json.load(sys.stdin):\n"
        f"    print(json.dumps({{'us': int(us) or {ending}}}), flush=True)\n"
    )
    program.chmod(0o755)
    before, failed, after = Programs(tmp_path, time_limit=5).decoding([["1"], ["0"], ["3"]], trials=1)
    assert (before, after) == ({"us": 1}, {"us": 3})
    assert message in failed["error"]


@pytest.fixture
def pretended_vllm(probed, run, monkeypatch):
    monkeypatch.setattr(Programs, "device", lambda self: probed | {"gpu": True})
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("pretended_vllm")), prepend=os.pathsep)


def test_vllm_stands_beside_the_rows_of_its_shape(run, plan, pretended_vllm, tmp_path, capsys):
    status, sections = run("widths", "prompts")
    assert status == 0, capsys.readouterr().err
    (one, three, other), (prompt,) = (section["rows"] for section in sections.values())
    # Steps in which some request has not begun, or has ended, do not count.
    assert [row["peers"]["vLLM"]["us"] for row in (one, three, prompt)] == [1000, 3000, 40000]
    assert "peers" not in other
    assert sections["widths"]["versions"]["vLLM"] == "pretended"
    assert table_rows(capsys.readouterr().out)["tiny, 3 requests"][3:] == ["3.00", f"{3000 / three['us']:.2f}"]
    assert main(["report", str(tmp_path / "results.json"), "--charts", str(tmp_path)], plan) == 0
    assert "3.00" in ElementTree.parse(tmp_path / "vllm.svg").getroot().itertext()


def test_a_failing_job_of_vllm_spares_the_others(run, plan, pretended_vllm):
    widths = steps(plan.widths[0], 1, 5, 3)  # Five requests never all run together there.
    status, sections = run("widths", plan=dataclasses.replace(plan, widths=widths))
    assert status == 1
    assert all("us" in row for row in sections["widths"]["rows"])
    assert ["us" in row["peers"]["vLLM"] for row in sections["widths"]["rows"]] == [True, False, True]


def test_a_python_without_vllm_is_no_failure(run, pretended_vllm, tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -I -S "$@"\n')
    python.chmod(0o755)
    status, sections = run("prompts", "--vllm-python", str(python))
    assert status == 0
    assert "has no vLLM" in sections["prompts"]["rows"][0]["peers"]["vLLM"]["missing"]


def test_a_prompt_takes_two_operations_for_each_weight_and_causal_attention():
    # Qwen3-8B has 6.95 billion weights outside its embeddings and head.
    assert prompt_flops(QWEN3_8B, 1) == pytest.approx(2 * 6.95e9, rel=1e-3)
    assert prompt_flops(QWEN3_8B, 2) - 2 * prompt_flops(QWEN3_8B, 1) == 36 * 4 * 4096


def test_what_is_missing_is_no_failure(run, decode_sample, tmp_path, monkeypatch):
    folder = tmp_path / "samples/benchmarks"
    folder.mkdir(parents=True)
    (folder / "decoding").symlink_to(decode_sample.parent / "benchmarks/decoding")
    monkeypatch.setitem(sys.modules, "suite.torch_peers", None)
    status, sections = run("decode", "sort", build=tmp_path)
    assert status == 0
    assert "us" in sections["decode"]["rows"][0]
    assert "missing" in sections["decode"]["rows"][0]["peers"]["PyTorch"]
    assert "EVERKERNEL_PEERS" in sections["sort"]["rows"][0]["missing"]


@pytest.mark.parametrize("fault", [torch.nan, torch.inf, -0.03])
def test_one_wrong_logit_is_refused(fault):
    exact = torch.linspace(-3, 3, 1000)[None]
    logits = exact.clone()
    assert torch_peers.judge([999], logits, exact, exact + 0.01)["logits_rms_error"] == 0
    logits[0, 500] += fault
    with pytest.raises(BenchmarkError, match="logits are wrong"):
        torch_peers.judge([999], logits, exact, exact + 0.01)


@pytest.mark.parametrize(
    ("limit", "token"),
    [
        ({"temperature": 0}, 1),
        ({"top_k": 2}, 2),
        ({"top_p": 0.8}, 2),
        ({"top_k": 2, "top_p": 0.65}, 1),
        ({"min_p": 0.2}, 2),
        ({"masked": True}, 2),
        ({"masked": True, "top_k": 1}, 1),
    ],
)
def test_a_token_that_the_request_rules_out_is_refused(limit, token):
    plain = torch_sampler.Request(1, top_k=0, top_p=1, min_p=0, repetition_penalty=1, masked=False, top_count=0)
    request, logits = dataclasses.replace(plain, **limit), torch.tensor([[0.6, 0.3, 0.1]]).log()
    banned = torch.tensor([False, False, True])
    torch_sampler.check(torch.tensor([[0]]), logits, request, banned)
    with pytest.raises(BenchmarkError):
        torch_sampler.check(torch.tensor([[token]]), logits, request, banned)


def write_gemm(path, card, section, us):
    row = {"name": "qkv", "rows": 8, "us": us, "peers": {"cuBLAS": {"us": 6.0}}}
    run = {"date": "", "versions": {}, "read_gb_per_second": 1, "method": "", "rows": [row]}
    path.write_text(json.dumps({"card": card, "sections": {section: run}}))
    return str(path)


def test_runs_on_one_card_merge_and_others_do_not(tmp_path, capsys):
    runs = [("A", "gemm", 2.0), ("A", "sampling", 3.0), ("A", "gemm", 4.0), ("B", "gemm", 5.0)]
    files = [write_gemm(tmp_path / f"{index}.json", *each) for index, each in enumerate(runs)]
    assert main(["report", *files[:3], "--charts", str(tmp_path)], Plan()) == 0
    cells = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| qkv")]
    assert cells == ["| qkv | 4.0 / 6.0 (1.50) |", "| qkv | 3.0 / 6.0 (2.00) |"]
    assert "qkv" in ElementTree.parse(tmp_path / "speed-ups.svg").getroot().itertext()
    assert main(["report", *files], Plan()) == 1
    assert "is from B" in capsys.readouterr().err


def test_the_published_results_are_readable(capsys):
    assert main(["report", str(Path(__file__).parents[2] / "docs/results/h100.json")], Plan()) == 0
    assert "| Qwen3-8B |" in capsys.readouterr().out


@pytest.mark.parametrize("sections", [[], {"sort": 1}, {"sort": {"rows": []}}])
def test_another_file_gets_a_message(sections, tmp_path, capsys):
    (tmp_path / "other.json").write_text(json.dumps({"card": "A", "sections": sections}))
    assert main(["report", str(tmp_path / "other.json")], Plan()) == 1
    assert "other.json is no file of results" in capsys.readouterr().err


def test_users_tasks_are_timed_beside_ordinary_kernels(run, plan):
    status, sections = run("own-tasks", plan=dataclasses.replace(plan, own_task_sizes=("--bits", "12", "--side", "9")))
    rows = sections["own-tasks"]["rows"]
    assert status == 0
    assert all(row["us"] > 0 for row in rows)
    assert [list(row.get("peers", ())) for row in rows] == [["ordinary kernels"]] * 5 + [[], ["ordinary kernels"]]


def test_a_frame_is_timed_beside_ordinary_kernels(run, plan):
    status, sections = run("splats", plan=dataclasses.replace(plan, splat_counts=(50,)))
    row, edit = sections["splats"]["rows"]
    assert edit["us"] > 0
    assert status == 0
    assert row["us"] > 0
    assert row["pairs"] > 50
    assert list(row["peers"]) == ["ordinary kernels"]


def test_primitives_are_tabled_by_size_beside_cub(run, monkeypatch, capsys):
    rows = [{"primitive": name, "bits": 14, "us": us, "cub_us": 6.0} for name, us in [("reduce", 2.0), ("scan", 4.0)]]
    monkeypatch.setattr(Programs, "run", lambda self, command: {"results": rows})
    assert run("primitives")[0] == 0
    assert table_rows(capsys.readouterr().out)["2^14"] == ["2.0 / 6.0 (3.00)", "4.0 / 6.0 (1.50)"]
