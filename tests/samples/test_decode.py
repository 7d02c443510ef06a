"""The decode sample, and the other programs that load a model, run as a user would run them."""

import json
import math
import struct
import subprocess
from array import array
from random import Random

import pytest

HIDDEN, FFN, VOCABULARY, CONTEXT, EOS = 32, 48, 67, 200, 5
PROMPT = ("--prompt-ids", "1,2,3")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A random model of one layer, which needs no other package to write."""
    layer = {f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"}
    layer |= {"mlp.gate_proj": (FFN, HIDDEN), "mlp.up_proj": (FFN, HIDDEN), "mlp.down_proj": (HIDDEN, FFN)}
    layer |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    shapes = {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (VOCABULARY, HIDDEN), "model.norm": (HIDDEN,), "lm_head": (VOCABULARY, HIDDEN)}

    random, header, data = Random(1), {}, b""
    for name, shape in shapes.items():
        values = array("f", (random.gauss(1 if len(shape) == 1 else 0, 0.3) for _ in range(math.prod(shape)))).tobytes()
        offsets = [len(data), len(data) + len(values)]
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        data += values
    folder = tmp_path_factory.mktemp("checkpoint")
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    config = {
        "model_type": "llama",
        "hidden_size": HIDDEN,
        "intermediate_size": FFN,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": CONTEXT,
        "eos_token_id": EOS,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def run(sample, model, *arguments):
    command = [sample, "--model", model, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


@pytest.fixture
def report(decode_sample, checkpoint, device):
    def make(*arguments):
        result = run(decode_sample, checkpoint, "--device", device, "--json", *arguments)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return make


def test_greedy_tokens_are_the_best_of_the_dumped_logits(report, device, tmp_path):
    result = report("--prompt-length", 32, "--new-tokens", 128, "--ignore-eos", "--dump-logits", tmp_path / "logits")
    logits = array("f", (tmp_path / "logits").read_bytes())
    rows = [logits[at : at + VOCABULARY] for at in range(0, len(logits), VOCABULARY)]
    assert len(logits) == 128 * VOCABULARY
    assert all(map(math.isfinite, logits))
    assert result["tokens"] == [row.index(max(row)) for row in rows]

    assert result["device"] == device
    assert result["kernel_launches"] in (1, 2)  # A busy machine can keep the host away until the kernel parks.
    assert result["first_token_us"] > 0
    assert 0 < result["median_us_per_token"] <= result["p99_us_per_token"]
    assert result["efficiency"] == pytest.approx(result["floor_us"] / result["median_us_per_token"])


def test_each_sampling_option_changes_the_tokens(report):
    def tokens(*arguments):
        return tuple(report(*PROMPT, "--new-tokens", 40, "--ignore-eos", *arguments)["tokens"])

    options = [(), ("--repetition-penalty", 2), ("--temperature", 1), ("--temperature", 1, "--seed", 1)]
    options += [("--top-k", 3), ("--top-p", 0.7), ("--min-p", 0.2)]
    assert len({tokens(*option) for option in options}) == len(options)


@pytest.mark.parametrize("mode", [(), ("masks",), ("logits",)])
def test_lock_step_leaves_the_tokens_as_they_are(report, mode):
    arguments = (*PROMPT, "--new-tokens", 20, "--ignore-eos", "--temperature", 1)
    assert report("--lock-step", *mode, *arguments)["tokens"] == report(*arguments)["tokens"]


@pytest.mark.parametrize("mode", [(), ("--lock-step", "masks")])
def test_speculation_saves_steps_and_leaves_the_tokens_as_they_are(report, device, mode):
    arguments = (*PROMPT, "--new-tokens", 150, "--ignore-eos", *mode)
    result = report("--speculate", 4, *arguments)
    assert 0 < result["accepted"] <= result["drafted"]
    assert result["steps"] + result["accepted"] == len(result["tokens"]) == 150
    if device == "cpu":  # On the GPU a wider step rounds differently.
        assert result["tokens"] == report(*arguments)["tokens"]


def test_a_drafter_gives_the_same_tokens_in_fewer_cycles(report, checkpoint):
    arguments = (*PROMPT, "--new-tokens", 41, "--ignore-eos", "--temperature", 1, "--draft", checkpoint)
    plain, drafted = report(*arguments, "--draft-tokens", 0), report(*arguments, "--draft-tokens", 3)
    assert drafted["tokens"] == plain["tokens"]
    assert (plain["drafter"], plain["tokens_per_cycle"], plain["cycle_us"]) == ("", 1, plain["median_us_per_token"])
    assert drafted["drafter"] == checkpoint.name
    assert drafted["tokens_per_cycle"] == pytest.approx(40 / (40 - drafted["accepted"]))
    assert drafted["tokens_per_cycle"] > 2


def test_a_verifying_step_is_timed_against_a_plain_one(report):
    result = report(*PROMPT, "--new-tokens", 20, "--ignore-eos", "--time-draft", 4)
    assert result["verify_steps"] == pytest.approx(result["verify_us"] / result["median_us_per_token"])


def test_the_cache_format_reaches_the_logits(report, tmp_path):
    def logits(*arguments):
        report("--prompt-length", 100, "--new-tokens", 1, "--dump-logits", tmp_path / "logits", *arguments)
        return array("f", (tmp_path / "logits").read_bytes())

    plain, small = logits(), logits("--kv-dtype", "int8", "--page-size", 64)
    assert 0 < math.dist(plain, small) < 0.1 * math.hypot(*plain)


def test_compression_saves_bits_and_changes_no_logit(report, tmp_path):
    def decode(*arguments):
        result = report(*PROMPT, "--new-tokens", 8, "--ignore-eos", "--dump-logits", tmp_path / "logits", *arguments)
        return result["bits_per_weight"], (tmp_path / "logits").read_bytes()

    (fewer_bits, logits), (bits, plain_logits) = decode(), decode("--compress", "off")
    assert fewer_bits < 0.85 * bits
    assert logits == plain_logits


def test_a_prompt_may_fill_the_context_and_takes_a_step_for_each_chunk(report):
    result = report("--prompt-length", CONTEXT, "--new-tokens", 1, "--chunk-size", 50)
    assert (len(result["tokens"]), result["steps"]) == (1, 4)


def test_each_request_of_a_batch_has_its_own_seed_and_ends_at_eos(report):
    batch = report(*PROMPT, "--new-tokens", 60, "--temperature", 5, "--batch", 40)["batch_tokens"]
    assert len(batch) == 40
    assert len({tuple(tokens) for tokens in batch}) > 30
    assert any(len(tokens) < 60 for tokens in batch)
    for tokens in batch:
        assert EOS not in tokens[:-1]
        assert len(tokens) == 60 or tokens[-1] == EOS


@pytest.mark.parametrize(("limit", "running", "waves"), [((), 128, 1), (("--max-running", 32), 32, 4)])
def test_a_batch_runs_at_once_unless_it_is_limited(report, limit, running, waves):
    result = report(*PROMPT, "--new-tokens", 2, "--ignore-eos", "--batch", 128, *limit)
    assert (result["max_running"], result["steps"]) == (running, 1 + 2 * waves)


def test_the_plain_report_is_short(decode_sample, checkpoint):
    result = run(decode_sample, checkpoint, "--device", "cpu", *PROMPT, "--new-tokens", 4, "--ignore-eos")
    assert result.returncode == 0, result.stderr
    assert "3 in, 4 out" in result.stdout
    assert "efficiency" in result.stdout
    assert "bits each" in result.stdout
    assert len(result.stdout.splitlines()) < 10


def assert_refused(result, cause):
    assert result.returncode > 0
    assert result.stdout == ""
    assert cause in result.stderr
    assert len([line for line in result.stderr.splitlines() if "Compiling the kernel" not in line]) <= 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--prompt-ids", f"1,{VOCABULARY}"), f"Token id {VOCABULARY}"),
        (("--prompt-ids=1,-2",), "Token id -2"),
        (("--prompt-ids", "1,x"), "--prompt-ids"),
        (("--prompt-ids", ""), "--prompt-ids"),
        (("--prompt-ids", "1,,2"), "--prompt-ids"),
        (("--prompt-ids", "1,4294967297"), "--prompt-ids"),
        ((*PROMPT, "--prompt-length", 3), "excludes"),
        (("--prompt-length", CONTEXT + 1), "context"),
        (("--prompt-length", CONTEXT, "--new-tokens", 2), "context"),
        (("--prompt-length", 2**31 - 1, "--new-tokens", 2**31 - 1), "context"),
        (("--new-tokens", 0), "--new-tokens"),
        (("--temperature", "nan"), "temperature"),
        (("--top-p", 2), "top_p"),
        (("--seed", -1), "--seed"),
        (("--batch", 0), "--batch"),
        (("--kv-dtype", "int4"), "--kv-dtype"),
        (("--compress", "on"), "--compress: on not in {always,auto,off}"),
        (("--page-size", 24), "--page-size"),
        (("--speculate", 32), "--speculate"),
        (("--draft-tokens", 8), "--draft-tokens"),
        (("--draft-tokens", 2), "has no drafter"),
        (("--draft", "smollm2-135m"), "cannot draft for"),
        (("--device", "tpu"), "--device"),
        (("--lock-step", "sideways"), "--lock-step"),
    ],
)
def test_a_bad_argument_gets_one_message(decode_sample, checkpoint, arguments, cause):
    assert_refused(run(decode_sample, checkpoint, *arguments), cause)


def test_a_bad_file_gets_one_message(decode_sample, checkpoint, tmp_path):
    assert_refused(run(decode_sample, tmp_path / "nowhere"), "nowhere")
    assert_refused(run(decode_sample, checkpoint, "--dump-logits", tmp_path / "no/folder"), "no/folder")

    (tmp_path / "config.json").write_text((checkpoint / "config.json").read_text())
    (tmp_path / "model.safetensors").write_bytes((checkpoint / "model.safetensors").read_bytes()[:-100])
    assert_refused(run(decode_sample, tmp_path, "--device", "cpu"), "model.safetensors")


def test_too_little_memory_gets_one_message(decode_sample):
    limited = ["sh", "-c", 'ulimit -v 2000000 && exec "$@"', "sh", decode_sample]
    command = [*limited, "--model", "llama-3.1-8b", "--device", "cpu"]
    assert_refused(subprocess.run(command, capture_output=True, text=True, timeout=300, check=False), "memory")


@pytest.mark.parametrize("ids", [[1], [1, VOCABULARY], [1, -1], [1, 2**64 - 1], [1, 2.5]])
def test_perplexity_refuses_what_is_no_list_of_token_ids(perplexity_sample, checkpoint, ids, tmp_path):
    (tmp_path / "ids.json").write_text(json.dumps(ids))
    assert_refused(run(perplexity_sample, checkpoint, "--tokens", tmp_path / "ids.json"), "two or more token ids")


def test_a_trace_has_a_track_for_each_sm_and_changes_no_token(report, tmp_path):
    path = tmp_path / "trace.json"
    traced = report(*PROMPT, "--new-tokens", 5, "--ignore-eos", "--trace", path)
    assert traced["tokens"] == report(*PROMPT, "--new-tokens", 5, "--ignore-eos")["tokens"]
    rows = [line.split() for line in traced["trace_summary"].splitlines()]
    assert [row[0] for row in rows if row[-1] == "SampleTokens"] == ["5"]
    events = json.loads(path.read_text())["traceEvents"]
    assert {"Critical path", "SM 000"} <= {event["args"]["name"] for event in events if event["ph"] == "M"}
    assert {"waiting", "running"} <= {event.get("cat") for event in events}


def test_decoding_between_sorts_gives_the_same_bits_twice(decode_sample, checkpoint):
    soak = decode_sample.parent / "benchmarks/soak"
    # The GPU's memory counts other processes too, so the suite gives it room.
    result = run(soak, checkpoint, "--seconds", 0.5, "--keys", 20000, "--slack-mib", 1024)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "the same bits" in result.stdout


def test_another_stream_runs_during_a_decode(decode_sample, checkpoint, gpu):
    result = run(decode_sample.parent / "benchmarks/neighbour", checkpoint, "--seconds", 0.2)
    assert result.returncode == 0, result.stderr
    counts = {line[:36].strip(): int(line[36:46]) for line in result.stdout.splitlines() if "beside" in line}
    assert counts.keys() == {"token, beside the other kernel", "other kernel, beside the decoder"}
    assert min(counts.values()) > 1
