"""Sort, GEMM, attention and sampling from Python, on PyTorch's tensors and against its results."""

from typing import get_args

import everkernel as ek
import numpy as np
import pytest
import torch
from everkernel import _gemm, _native


@pytest.fixture
def run(runtime, torch_device):
    """Runs tasks after PyTorch's kernels, which here make tensors on the Runtime's device."""

    def run_tasks(*tasks):
        graph = ek.Graph()
        for task in tasks:
            graph.add(task)
        stream = torch.cuda.current_stream() if torch_device == "cuda" else None
        runtime.submit(runtime.compile(graph), after=stream).wait()

    torch.manual_seed(0)
    with torch.device(torch_device):
        yield run_tasks


def test_sorts_agree_with_torch(runtime, run):
    keys, values = torch.randn(5000).bfloat16(), torch.arange(5000)
    scratch = runtime.allocate(ek.sort_scratch_bytes(5000, ek.bfloat16, np.int64))
    ascending, descending = keys.sort(stable=True), keys.sort(stable=True, descending=True)
    out, indices, first = torch.empty_like(keys), torch.empty_like(values), keys.clone()
    run(
        ek.argsort(keys, out, indices, scratch=scratch),
        ek.sort_pairs(first, values.clone(), scratch=scratch, count=torch.tensor([100])),
        ek.sort_pairs(keys, values, scratch=scratch, descending=True),
    )
    assert torch.equal(out, ascending.values)
    assert torch.equal(indices, ascending.indices)
    assert torch.equal(values, descending.indices)
    assert first[:100].diff().min() >= 0 > first[100:].diff().min()


def test_sort_refuses_what_cpp_would_not_compile():
    keys, scratch = np.zeros(8, np.int32), np.zeros(ek.sort_scratch_bytes(8, np.int32, np.int64), np.uint8)
    with pytest.raises(ek.InvalidArgument, match="holds int32, but its output float32"):
        ek.sort_keys(keys, scratch=scratch, sorted_keys=np.zeros(8, np.float32))
    with pytest.raises(ek.InvalidArgument, match="A value has 4 or 8 bytes"):
        ek.sort_pairs(keys, np.zeros(8, np.int16), scratch=scratch)
    with pytest.raises(ek.InvalidArgument, match="`count` must hold integers"):
        ek.sort_keys(keys, scratch=scratch, count=np.ones(1, np.float32))


@pytest.mark.parametrize("rows", [3, 70])
def test_gemm_agrees_with_torch(runtime, run, rows):
    weights, x, bias = (torch.randn(48, 64) / 8).bfloat16(), torch.randn(rows, 64).bfloat16(), torch.randn(48)
    matrix = ek.PackedMatrix(rows=48, columns=64)
    matrix["data"] = runtime.allocate(ek.packed_bytes(matrix))
    y = torch.empty(rows, 48)
    product = ek.Gemm(weights=matrix, rows=rows, input=x, output=y, bias=bias, activation="gelu_tanh")
    scratch = runtime.allocate(ek.gemm_scratch_bytes(rows, 64))
    run(ek.pack(matrix, weights), ek.gemm(**product, scratch=scratch if rows > 32 else None))
    expected = torch.nn.functional.gelu(x.float() @ weights.float().T + bias, approximate="tanh")
    torch.testing.assert_close(y, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("pruned", "compress", "storage"),
    [(False, "auto", "compressed"), (True, "auto", "kept_plain"), (False, "off", "plain")],
)
def test_a_runtime_packs_a_matrix_that_keeps_every_weight(runtime, run, pruned, compress, storage):
    weights = torch.randn(256, 128).bfloat16()
    weights[3, 5], weights[200, 127] = 2.0**40, 2.0**-40
    if pruned:
        weights[:, ::2] = 0
    if weights.is_cuda:
        torch.cuda.synchronize()
    shape = ek.PackedMatrix(rows=256, columns=128)
    matrix = runtime.pack(shape, weights, compress=compress)
    assert matrix["storage"] == storage
    assert matrix["data"].nbytes <= (0.8 if storage == "compressed" else 1) * ek.packed_bytes(shape)
    y, scratch = torch.empty(128, 256), runtime.allocate(ek.gemm_scratch_bytes(128, 128))
    run(ek.gemm(weights=matrix, rows=128, input=torch.eye(128), output=y, scratch=scratch))
    assert torch.equal(y.T, weights.float())


def test_packing_refuses_what_it_cannot_do():
    runtime, shape = ek.Runtime(device="cpu"), ek.PackedMatrix(rows=16, columns=64)
    weights = np.ones((16, 64), np.float32)
    with pytest.raises(ek.InvalidArgument, match="`compress` takes one of 'auto', 'off', 'always', not True"):
        runtime.pack(shape, weights, compress=True)
    with pytest.raises(ek.InvalidArgument, match="source"):
        runtime.pack(shape, weights[:8])
    with pytest.raises(ek.InvalidArgument, match="cannot be written"):
        ek.pack(runtime.pack(shape, weights), weights)


def test_attention_agrees_with_torch(runtime, run):
    rows, shape = 20, ek.AttentionShape(heads=2, kv_heads=2, head_dim=64, type="fp16")
    qkv, output = torch.randn(rows, 3, 2, 64), torch.empty(rows, 2, 64, dtype=torch.float16)
    tasks = ek.attention(
        shape=shape,
        rows=rows,
        qkv=qkv,
        sequences=torch.tensor([[position, 0] for position in range(rows)], dtype=torch.int32),
        page_table=torch.tensor([1, 0], dtype=torch.int32),
        cache=runtime.allocate(2 * ek.page_bytes(shape)),
        output=output,
        scratch=runtime.allocate(ek.attention_scratch_bytes(shape, rows)),
        window=5,
    )
    run(*tasks)
    seen = torch.ones(rows, rows, dtype=torch.bool).tril().triu(-4)
    expected = torch.nn.functional.scaled_dot_product_attention(*qkv.permute(1, 2, 0, 3), attn_mask=seen)
    torch.testing.assert_close(output.float(), expected.transpose(0, 1), atol=5e-3, rtol=0)


def test_sampling_reads_each_rows_record(runtime, run):
    logits = torch.randn(3, 1000)
    requests = ek.sampling_rows(3, 1000, top_k=1, forced_token=[-1, 7, -1], top_count=2, skip=[False, False, True])
    results = runtime.allocate(3, ek.SAMPLING_RESULT)
    scratch = runtime.allocate(ek.sampling_scratch_bytes())
    run(
        ek.sample(
            rows=3, vocabulary=1000, logits=logits, requests=runtime.upload(requests), results=results, scratch=scratch
        )
    )
    found, best = runtime.download(results), logits[0].log_softmax(0).topk(2)
    assert found["token"].tolist() == [best.indices[0], 7, 0]
    assert found["top"][0, :2]["token"].tolist() == best.indices.tolist()
    assert found["top"][0, :2]["log_probability"] == pytest.approx(best.values.tolist(), abs=1e-4)
    with pytest.raises(ek.InvalidArgument, match="top_p"):
        ek.sampling_rows(1, 1000, top_p=2)


def test_python_names_every_format_of_weights_that_the_library_has():
    assert get_args(_gemm.Quantization) == tuple(_native._Quantization.__members__)
