"""Blocks that are written in Python."""

import json
import re
from pathlib import Path

import everkernel as ek
import numpy as np
import pytest

RUNNING_SUM = ek.TaskType(
    "RunningSum",
    source="""
#include <everkernel/attention_row.hpp>
#include <everkernel/state_row.hpp>
using namespace everkernel;
struct RunningSum {
  struct Arguments {
    Handed<float> input;
    In<int> sequences;
    In<int> state_rows;
    InOut<void> states;
    Out<float> output;
    int width;
  };
  static __device__ void run(const Arguments& on, Tile) {
    float* states = on.states.as<float>();
    for (int column = threadIdx.x; column < on.width; column += kBlockThreads) {
      float sum = 0;
      for (int row = 0; row < on.sequences.size() / 2; ++row) {
        if (on.sequences[2 * row] < 0) continue;
        const int from = on.state_rows[2 * row], to = on.state_rows[2 * row + 1];
        if (from != StateRow::kRowBefore) sum = from == StateRow::kNone ? 0 : states[from * on.width + column];
        on.output[row * on.width + column] = sum += on.input[row * on.width + column];
        if (to >= 0) states[to * on.width + column] = sum;
      }
    }
  }
};""",
    arguments={
        "input": ek.Handed(np.float32),
        "sequences": ek.In(np.int32),
        "state_rows": ek.In(np.int32),
        "states": ek.InOut(),
        "output": ek.Out(np.float32),
        "width": np.int32,
    },
    tiles=lambda *_: 1,
    cpu=lambda on, _: sum_on_cpu(on),
)


def sum_on_cpu(on):
    inputs, outputs = on.input.reshape(-1, on.width), on.output.reshape(-1, on.width)
    states = on.states.view(np.float32).reshape(-1, on.width)
    for row, (before, after) in enumerate(on.state_rows.reshape(-1, 2)):
        if on.sequences[2 * row] >= 0:
            outputs[row] = inputs[row] + (outputs[row - 1] if before == -2 else states[before] if before >= 0 else 0)
            if after >= 0:
                states[after] = outputs[row]


def running_sum_block(declare):
    """Replaces each embedding with the sum of its sequence's so far."""
    width = declare.shape["hidden"]
    state = declare.state(4 * width)

    def tasks(on):
        views = {"sequences": on.sequences, "state_rows": on.state_rows, "states": on.states[0]}
        return [RUNNING_SUM(input=on.inputs[0], output=on.outputs[0].data, width=width, **views)]

    def build(step, hidden):
        return step.add(inputs=[{"value": hidden}], outputs=[{"width": width}], states=[state], tasks=tasks)[0]

    return build


def load(runtime, folder, change):
    def describe(config, _):
        architecture = ek.family.describe_llama(config)
        change(architecture["blocks"])
        return architecture

    return ek.Model.load(runtime, folder, families=[ek.family.Family("llama", [], describe)])


def forward(model, embeddings, cuts, tokens=None):
    """The logits of one sequence, in steps that end at `cuts`."""
    runtime, info = model.runtime, model.info
    shared = {
        "page_table": runtime.upload(np.zeros(1, np.int32)),
        "cache": runtime.allocate(model.cache_bytes(1), np.uint8),
        "workspace": runtime.allocate(model.workspace_bytes(len(embeddings)), np.uint8),
        "states": runtime.allocate(len(cuts) * max(info.state_bytes, 1), np.uint8),
    }
    graph, outputs = ek.Graph(), []
    for index, (begin, end) in enumerate(zip([0, *cuts], cuts, strict=False)):
        state_rows = np.array([[-2, -1]] * (end - begin), np.int32)
        state_rows[0, 0], state_rows[-1, 1] = index - 1, index
        outputs.append(runtime.allocate((end - begin, info.vocabulary), np.float32))
        model.forward(
            graph,
            rows=end - begin,
            hidden=runtime.upload(embeddings[begin:end]),
            sequences=runtime.upload(np.array([[position, 0] for position in range(begin, end)], np.int32)),
            state_rows=runtime.upload(state_rows),
            logits=outputs[-1],
            tokens=None if tokens is None else runtime.upload(np.array(tokens[begin:end], np.int32)),
            **shared,
        )
    runtime.submit(runtime.compile(graph)).wait()
    return np.concatenate([runtime.download(logits) for logits in outputs])


@pytest.fixture
def runtime(device):
    return ek.Runtime(device=device, sms=2)


@pytest.fixture
def embeddings():
    return np.random.default_rng(0).standard_normal((5, 64), np.float32)


def test_the_running_sum_compiles_for_a_gpu(tiny_model, embeddings):
    runtime = ek.Runtime(device="cpu", sms=2, check_architecture=90)
    summing = load(runtime, tiny_model, lambda blocks: blocks.insert(0, running_sum_block))
    assert np.isfinite(forward(summing, embeddings[:1], [1])).all()


def test_block_keeps_a_recurrent_state_between_steps(runtime, tiny_model, embeddings):
    summing = load(runtime, tiny_model, lambda blocks: blocks.insert(0, running_sum_block))
    assert summing.info.state_bytes == 4 * 64
    expected = forward(ek.Model.load(runtime, tiny_model), embeddings.cumsum(axis=0), [3, 4, 5])
    assert np.array_equal(forward(summing, embeddings, [3, 4, 5]), expected)


def test_block_looks_the_rows_tokens_up_in_a_table_of_its_own(runtime, tiny_model, embeddings):
    def block(declare):
        table = declare.table("model.embed_tokens", declare.shape["vocabulary"], declare.shape["hidden"])
        return lambda step, hidden: step.norm({}, step.embed(table, scale=4, fallback=7), hidden)

    plain, adding = ek.Model.load(runtime, tiny_model), load(runtime, tiny_model, lambda all_: all_.insert(0, block))
    graph, rows = ek.Graph(), runtime.allocate(embeddings.shape, np.float32)
    plain.embed(graph, runtime.upload(np.array([3, 7, 0, 7, 9], np.int32)), rows)
    runtime.submit(runtime.compile(graph)).wait()
    expected = forward(plain, embeddings + 4 * runtime.download(rows), [4, 5])
    assert np.array_equal(forward(adding, embeddings, [4, 5], [3, -5, 0, plain.info.vocabulary, 9]), expected)
    assert adding.info.step_weight_bytes == plain.info.step_weight_bytes
    with pytest.raises(ek.InvalidArgument, match="ForwardStep::tokens"):
        forward(adding, embeddings, [5])


def test_a_step_that_discards_its_hidden_rows_does_not_finish_them(runtime, tiny_model, embeddings):
    def hidden_after(model, **options):
        graph, hidden = ek.Graph(), runtime.upload(embeddings)
        model.forward(
            graph,
            rows=len(embeddings),
            hidden=hidden,
            sequences=runtime.upload(np.array([[position, 0] for position in range(len(embeddings))], np.int32)),
            page_table=runtime.upload(np.zeros(1, np.int32)),
            cache=runtime.allocate(model.cache_bytes(1), np.uint8),
            workspace=runtime.allocate(model.workspace_bytes(len(embeddings)), np.uint8),
            **options,
        )
        runtime.submit(runtime.compile(graph)).wait()
        return runtime.download(hidden)

    model = ek.Model.load(runtime, tiny_model)
    assert not np.array_equal(hidden_after(model, discards_hidden=True), hidden_after(model))


def test_llamas_layer_written_in_python_gives_the_same_bits(runtime, tiny_model, embeddings):
    def rewritten(attention, feed_forward):
        def block(declare):
            shape = declare.shape
            hidden, keys = shape["hidden"], shape["kv_heads"] * shape["head_dim"]
            norms = [declare.norm(each.norm, hidden) for each in (attention, feed_forward)]
            qkv = declare.matrix(attention.qkv, outputs=[hidden, keys, keys], inputs=hidden)
            output = declare.matrix(attention.output, outputs=[hidden], inputs=hidden)
            up = declare.matrix(feed_forward.up, outputs=[shape["ffn"]] * 2, inputs=hidden, gated=True)
            down = declare.matrix(feed_forward.down, outputs=[hidden], inputs=shape["ffn"])
            pages = declare.pages(kv_heads=shape["kv_heads"], head_dim=shape["head_dim"])
            rope = declare.constant(attention.rope["frequencies"])

            def build(step, stream):
                attended = step.attention(pages, step.linear(qkv, stream, norm=norms[0]), rope_frequencies=rope)
                step.keep("halfway", step.linear(output, attended, residual=stream))
                activated = step.linear(up, step.kept("halfway"), norm=norms[1], type=step.type)
                return step.linear(down, activated, residual=step.kept("halfway"))

            return build

        return block

    def change(blocks):
        blocks[:2] = [rewritten(*blocks[:2])]

    expected = forward(ek.Model.load(runtime, tiny_model), embeddings, [4, 5])
    assert np.array_equal(forward(load(runtime, tiny_model, change), embeddings, [4, 5]), expected)


def test_the_guides_bottleneck_loads_its_tensors_and_adds_to_the_stream(runtime, tiny_model, embeddings):
    from safetensors.numpy import save_file

    guide = {}
    exec(re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/blocks.md").read_text(), re.S)[1], guide)
    # The embeddings' first column is large, so SiLU passes it, and it is added to the second.
    embeddings[:, 0] = 64
    tensors = {"extra.down.weight": np.eye(8, 64, dtype=np.float32), "extra.up.weight": np.zeros((64, 8), np.float32)}
    tensors["extra.up.weight"][1, 0] = 1 / 64
    save_file(tensors, tiny_model / "extra.safetensors")
    index = tiny_model / "model.safetensors.index.json"
    shards = json.loads(index.read_text())["weight_map"] | dict.fromkeys(tensors, "extra.safetensors")
    index.write_text(json.dumps({"weight_map": shards}))

    ours = forward(
        load(runtime, tiny_model, lambda blocks: blocks.insert(0, guide["bottleneck"]("extra", 8))), embeddings, [5]
    )
    embeddings[:, 1] += 1
    assert np.array_equal(ours, forward(ek.Model.load(runtime, tiny_model), embeddings, [5]))


def test_faulty_block_is_refused_and_what_it_was_lent_stops_working(tiny_model):
    runtime, lent = ek.Runtime(device="cpu", sms=1), []

    def hoarding(declare):
        lent.append(declare)
        return lambda step, hidden: lent.append(step) or hidden

    load(runtime, tiny_model, lambda blocks: blocks.append(hoarding))
    with pytest.raises(ek.InvalidArgument, match="only until the block has returned"):
        lent[0].state(4)
    with pytest.raises(ek.InvalidArgument, match="only until the block has been built"):
        lent[1].kept("anything")
    with pytest.raises(TypeError, match="must return the function that builds it"):
        load(runtime, tiny_model, lambda blocks: blocks.append(lambda _: None))
    with pytest.raises(ek.InvalidArgument, match="takes a dict, not None"):
        load(runtime, tiny_model, lambda blocks: blocks.append(lambda _: lambda *_: None))
    with pytest.raises(ZeroDivisionError):
        load(runtime, tiny_model, lambda blocks: blocks.append(lambda _: lambda *_: 1 / 0))


def test_block_with_a_state_decodes_forks_and_rewinds(tiny_model):
    model = load(ek.Runtime(device="cpu", sms=2), tiny_model, lambda blocks: blocks.insert(0, running_sum_block))
    decoder = ek.Decoder(model, max_running=2, chunk_tokens=32, cache_tokens=128, share_prefixes=False)
    options = {"max_tokens": 1, "keep_logits": True, "ignore_eos": True}
    chat = decoder.generate([3, 1, 4, 1, 5] * 4, max_tokens=3, speculate=4, ignore_eos=True)
    chat.wait()
    fork = chat.fork([9], **options)
    chat.rewind(18)
    chat.extend([2], **options)
    for request in (fork, chat):
        (token,) = request
        (alone,) = decoder.generate(request.tokens()[:-1], **options)
        assert np.array_equal(token.logits, alone.logits)


def test_one_expert_gives_what_its_feed_forward_block_gives(runtime, tiny_model, embeddings):
    from safetensors.torch import load_file, save_file

    tensors = {}
    for shard in list(tiny_model.glob("model*.safetensors*")):
        tensors |= load_file(shard) if shard.suffix == ".safetensors" else {}
    expected = forward(ek.Model.load(runtime, tiny_model), embeddings, [4, 5])
    mlp = "model.layers.0.mlp"
    tensors = {name.replace(mlp, f"{mlp}.0"): tensor for name, tensor in tensors.items()}
    tensors["router.weight"] = tensors[f"{mlp}.0.up_proj.weight"][:1].clone()
    (tiny_model / "model.safetensors.index.json").unlink()
    save_file(tensors, tiny_model / "model.safetensors")

    def change(blocks):
        blocks[1] = ek.family.ExpertsBlock(
            norm=blocks[1].norm,
            experts=1,
            choices=1,
            ffn=96,
            logits={"modules": ["router"]},
            router={"score": "sigmoid"},
            up={"name": mlp, "parts": ["gate_proj", "up_proj"]},
            down={"name": mlp, "parts": ["down_proj"]},
        )

    model = load(runtime, tiny_model, change)
    # The two round their inputs to bf16 on different sides of the norm.
    np.testing.assert_allclose(forward(model, embeddings, [4, 5]), expected, atol=0.03, equal_nan=False)
    assert (model.info.experts, model.info.expert_parameters) == (1, 3 * 64 * 96)
    assert model.expert_reads(4) == {"steps": 1, "experts": 1, "step_weight_bytes": model.info.step_weight_bytes}
