"""`everkernel generate` and `everkernel chat`, run as a user runs them."""

import json
import re
import signal
import subprocess

import pytest
from everkernel._arguments import parse_arguments
from everkernel._setup import Setup
from random_llama import save_cycling_llama


@pytest.fixture
def generate(command, tiny_model):
    """Returns the tiny model's answer."""

    def run(*words, prompt="Hello"):
        output, _ = command.run("generate", "--model", tiny_model, "--max-tokens", 40, *words, prompt)
        return output.removesuffix("\n")

    return run


def test_real_model_answers_and_reports_its_speed(command, real_checkpoint, device):
    question = "What is the capital of France?"
    output, errors = command.run("generate", "--model", real_checkpoint, "--device", device, question)
    assert output == "The capital of France is Paris.\n"
    assert re.fullmatch(r"\[.+: 8 tokens at [\d.]+ tokens/s, prompt of 37 in [\d.]+ s\]", errors.splitlines()[-1])


def test_template_is_applied_unless_raw(generate):
    assert generate("--system", "Be brief") == generate("--raw", prompt="[system]Be brief[user]Hello[assistant]")


def test_model_without_template_continues_the_prompt(command, generate, tiny_model):
    continuation = generate("--raw")
    (tiny_model / "tokenizer_config.json").unlink()
    output, errors = command.run("generate", "--model", tiny_model, "--max-tokens", 40, "-", typed="Hello")
    assert output == continuation + "\n"
    assert "no chat template" in errors
    assert "40 tokens" in errors
    assert "cut short by --max-tokens" in errors


def test_answer_ends_before_a_stop_string(generate):
    whole = generate("--temperature", 1, "--seed", 1)
    stop = whole[20:24]
    assert generate("--temperature", 1, "--seed", 1, "--stop", "never", "--stop", stop) == whole[: whole.index(stop)]


def test_tokenizers_end_token_ends_the_answer_unseen(generate, tiny_model):
    whole = generate("--raw", "--temperature", 1, "--seed", 1)
    (tiny_model / "tokenizer_config.json").write_text(json.dumps({"eos_token": whole[20]}))
    assert generate("--raw", "--temperature", 1, "--seed", 1) == whole[: whole.index(whole[20])]


def test_reported_seed_repeats_the_answer(command, generate, tiny_model):
    output, errors = command.run("generate", "--model", tiny_model, "--max-tokens", 40, "--top-p", 0.9, "Hello")
    seed = int(re.search(r"seed (\d+)", errors)[1])
    assert generate("--top-p", 0.9, "--seed", seed) + "\n" == output
    assert generate("--top-p", 0.9, "--seed", seed + 1) + "\n" != output


def test_each_filter_can_narrow_sampling_to_the_best_token(generate):
    greedy = generate()
    assert [generate("--top-k", 1), generate("--top-p", 0), generate("--min-p", 1)] == [greedy] * 3


def test_penalties_reach_the_sampler(generate):
    assert len(set(generate())) < 40
    assert len(set(generate("--presence-penalty", 100))) == len(set(generate("--frequency-penalty", 100))) == 40
    assert generate("--repetition-penalty", 5) != generate()


@pytest.mark.parametrize(
    ("words", "cause", "status"),
    [
        (["--top-p", "1.5", "Hi"], "top_p", 1),
        (["--temperature", "nan", "Hi"], "temperature", 1),
        (["--top-k", "99999999999", "Hi"], "--top-k: must be from 0 to", 2),
        (["--stop", "", "Hi"], "at least one character", 1),
        (["--raw", ""], "prompt is empty", 1),
        (["--raw", "--system", "Be brief", "Hi"], "--system needs a chat template", 1),
        (["--cache-tokens", "64", "x" * 100], "117 tokens, which leaves no room in the cache of 64", 1),
        (["caf\udce9"], "not valid UTF-8", 1),
        (["refuse"], "template refused the conversation: Not that.", 1),
        (["--model", "./no/such/folder", "Hi"], "neither a folder nor a Hugging Face id", 1),
        (["--model", "llama-3.2-1b", "Hi"], "is a preset", 1),
    ],
)
def test_bad_input_is_refused_with_its_cause(command, tiny_model, words, cause, status):
    assert cause in command.refusal("generate", "--model", tiny_model, *words, status=status)


@pytest.mark.parametrize("name", ["tokenizer.json", "generation_config.json", "config.json", "model-00001-*"])
def test_damaged_file_is_named(command, tiny_model, name):
    [file] = tiny_model.glob(name)
    file.write_bytes(file.read_bytes()[:20])
    assert file.name in command.refusal("generate", "--model", tiny_model, "Hi")


OLD_DRIVER = """
#include <cstring>
extern "C" {
#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuInit) SUCCEEDS(cuDevicePrimaryCtxRetain) SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuCtxPushCurrent_v2) SUCCEEDS(cuCtxPopCurrent_v2) SUCCEEDS(cuStreamCreate) SUCCEEDS(cuEventCreate)
int cuDriverGetVersion(int* version) { *version = 13000; return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDeviceGet(int* device, int) { *device = 0; return 0; }
int cuDeviceGetName(char* name, int, int) { std::strcpy(name, "Tesla T4"); return 0; }
int cuDeviceTotalMem_v2(std::size_t* bytes, int) { *bytes = 1UL << 34; return 0; }
int cuDeviceGetAttribute(int* value, int which, int) { *value = which == 75 ? 7 : which == 76 ? 5 : 1; return 0; }
}
"""


def test_old_gpu_is_explained_and_the_cure_works(command, generate, tiny_model, tmp_path):
    compiler = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compiler, input=OLD_DRIVER, text=True, check=True)
    command.environment["LD_LIBRARY_PATH"] = str(tmp_path)
    message = command.refusal("generate", "--model", tiny_model, "Hi")
    assert re.search(r"Tesla T4 is an sm_75 GPU.*sm_80.*--device cpu", message, re.DOTALL)
    assert len(generate("--device", "cpu")) == 40


def test_closed_pipe_is_quiet(command, tiny_model):
    with command.start("generate", "--model", tiny_model, "--max-tokens", 16000, "Hi") as process:
        process.stdout.read(1)
        process.stdout.close()
        assert [line.split()[0] for line in process.stderr] == ["Loading"]
        assert process.wait() == 128 + signal.SIGPIPE


def test_chat_remembers_what_was_said(command, generate, tiny_model):
    output, errors = command.run(
        "chat", "--model", tiny_model, "--max-tokens", 40, typed="Hello\n\nrefuse\nMore\n", status=1
    )
    first, second = output.splitlines()
    assert "Not that." in errors
    assert first == generate()
    assert second == generate("--raw", prompt=f"[user]Hello[assistant]{first}[user]More[assistant]")
    # The last token of an answer is computed only when something follows it.
    assert "prompt of 83 (22 new)" in errors


def test_full_chat_drops_its_oldest_turns(command, generate, tiny_model):
    words = ["--model", tiny_model, "--max-tokens", 40, "--cache-tokens", 160, "--system", "Hm"]
    output, errors = command.run("chat", *words, typed="One\nTwo\nThree\n")
    _, second, third = output.splitlines()
    assert errors.count("oldest turns were dropped") == 1
    assert third == generate("--raw", prompt=f"[system]Hm[user]Two[assistant]{second}[user]Three[assistant]")


def test_cache_with_less_room_than_max_tokens_cuts_the_answer_short(command, generate, tiny_model):
    output, errors = command.run("generate", "--model", tiny_model, "--cache-tokens", 64, "Hello")
    assert output == generate("--max-tokens", 64 - len("[user]Hello[assistant]")) + "\n"
    assert "cut short by the cache of 64 tokens" in errors


@pytest.mark.parametrize(
    ("name", "setting", "cause"),
    [
        ("config.json", {"max_position_embeddings": 32}, "the model's context of 32 tokens"),
        ("generation_config.json", {"max_new_tokens": 3}, "max_new_tokens in generation_config.json"),
    ],
)
def test_cut_answer_names_the_checkpoints_limit(command, tiny_model, name, setting, cause):
    file = tiny_model / name
    file.write_text(json.dumps(json.loads(file.read_text()) | setting))
    assert f"cut short by {cause}" in command.run("generate", "--model", tiny_model, "Hello")[1]


def test_dtype_reaches_the_model(tiny_model):
    for dtype in "bf16", "fp16":
        setup = Setup(parse_arguments(["generate", "--model", str(tiny_model), "--dtype", dtype, "Hi"]))
        assert setup.load(setup.fetch(), cache_tokens=16).model.info.type == dtype


def test_drafts_that_follow_a_stop_string_stay_out_of_the_next_answer(command, tmp_path):
    # After each letter of the cycle the model says the next, so drafts are right and run past the stop string.
    folder = save_cycling_llama(tmp_path, ": hi\nUser:")
    words = ["chat", "--model", folder, "--cache-tokens", 256, "--speculate", 7]
    output, errors = command.run(*words, typed="hi\n" * 4)
    assert output == " hi\n" * 4
    assert "drafted tokens right" in errors


def test_chat_goes_on_after_an_answer_that_filled_the_cache(command, tiny_model):
    words = ["--model", tiny_model, "--max-tokens", 60, "--cache-tokens", 144]
    output, _ = command.run("chat", *words, typed="One\nTwo\nThree\n")
    assert [len(answer) for answer in output.splitlines()] == [60, 44, 58]


def test_ctrl_c_ends_the_answer_and_not_the_chat(command, tiny_model, device):
    with command.start("chat", "--model", tiny_model, "--device", device, "--max-tokens", 16000) as process:
        # With a cold cache, the GPU's compiles are announced too.
        messages = (line for line in process.stderr if not line.startswith("everkernel: Compiling the kernel"))
        next(messages)
        for line in "Hello", "Go on":
            print(line, file=process.stdin, flush=True)
            process.stdout.read(3)
            process.send_signal(signal.SIGINT)
            process.stdout.readline()
            assert next(messages).endswith("interrupted]\n")
        process.stdin.close()
        assert process.wait() == 0
