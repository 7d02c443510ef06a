"""The primitives from Python, against NumPy."""

from dataclasses import replace

import everkernel as ek
import numpy as np
import pytest

ABOVE = ek.Functor(
    "Above",
    source="struct Above { float limit; __device__ bool operator()(float x) const { return x > limit; } };",
    members=np.float32(0),
    cpu=lambda x, limit: x > limit,
)
PAIR = np.dtype([("value", np.float32), ("index", np.int32)])
BEST = ek.Functor(
    "Best",
    source="""struct Pair { float value; int index; };
    struct Best { __device__ Pair operator()(Pair a, Pair b) const { return b.value > a.value ? b : a; } };""",
    identity=(-np.inf, -1),
    cpu=lambda a, b: b if b["value"] > a["value"] else a,
)


@pytest.fixture
def scratch(runtime):
    return runtime.allocate(ek.PRIMITIVE_SCRATCH_BYTES)


def run(runtime, *tasks):
    graph = ek.Graph()
    for task in tasks:
        graph.add(task)
    runtime.submit(runtime.compile(graph)).wait()


def test_sums_fills_and_copies_agree_with_numpy(runtime, scratch):
    x = np.random.default_rng(0).integers(-100, 100, 3000, np.int8)
    items, count = runtime.upload(x), runtime.upload(np.array([2000]))
    sums, before, copies = (runtime.allocate(3000, np.int32) for _ in range(3))
    least, total, halves = (
        runtime.allocate(1, np.int32),
        runtime.allocate(1, np.int32),
        runtime.allocate(2, ek.bfloat16),
    )
    run(
        runtime,
        ek.inclusive_scan(items, sums, scratch=scratch),
        ek.exclusive_scan(items, before, scratch=scratch, total=total),
        ek.reduce(items, least, scratch=scratch, op="min"),
        ek.fill(copies, -7),
        ek.copy(sums, copies, count=count),
        ek.fill(halves, -1.5),
    )
    assert runtime.download(copies).tolist() == x[:2000].cumsum().tolist() + [-7] * 1000
    assert runtime.download(before).tolist() == (x.cumsum() - x).tolist()
    assert (runtime.download(least)[0], runtime.download(total)[0]) == (x.min(), x.sum())
    assert runtime.download(halves).view(np.uint16).tolist() == [0xBFC0] * 2


def test_picks_and_histograms_agree_with_numpy(runtime, scratch):
    x = np.random.default_rng(1).integers(0, 4, 500).astype(np.float32)
    items = runtime.upload(x)
    heads, flagged, others, best = (runtime.allocate(size, np.float32) for size in (500, 500, 500, 9))
    lengths, starts, counts, where = (runtime.allocate(size, np.int64) for size in (500, 500, 2, 9))
    found = runtime.allocate(3, np.int32)
    run(
        runtime,
        ek.run_lengths(items, heads, lengths, found[:1], scratch=scratch),
        ek.unique(items, None, found[1:2], scratch=scratch, positions=starts),
        ek.partition(items, flagged, others, found[2:], scratch=scratch, flags=runtime.upload(x == 2)),
        ek.histogram(items, counts, bin_of=(0, 3)),
        ek.top_k(items, best, scratch=scratch, smallest=True, positions=where),
    )
    runs, same, twos = runtime.download(found)
    assert np.repeat(runtime.download(heads)[:runs], runtime.download(lengths)[:runs]).tolist() == x.tolist()
    assert runtime.download(starts)[:same].tolist() == np.flatnonzero(np.diff(x, prepend=-1)).tolist()
    assert runtime.download(others)[: 500 - twos].tolist() == x[x != 2].tolist()
    assert runtime.download(counts).tolist() == [(x < 1.5).sum(), (x == 2).sum()]
    assert runtime.download(where).tolist() == sorted(x.argsort(kind="stable")[:9])


def test_functors_take_members_and_structs(runtime, scratch):
    x = np.random.default_rng(2).standard_normal(300, np.float32)
    items, picked, found = runtime.upload(x), runtime.allocate(300, np.float32), runtime.allocate(1, np.int32)
    pairs, best = runtime.upload(np.array(list(zip(x, range(300), strict=True)), PAIR)), runtime.allocate(1, PAIR)
    run(
        runtime,
        ek.select(items, picked, found, scratch=scratch, keep=ABOVE),
        ek.reduce(pairs, best, scratch=scratch, op=BEST),
    )
    assert runtime.download(picked)[: runtime.download(found)[0]].tolist() == x[x > 0].tolist()
    assert runtime.download(best)[0]["index"] == x.argmax()

    # Other members need no compile, which a submit would refuse.
    runtime.submit(ek.select(items, None, found, scratch=scratch, keep=replace(ABOVE, members=np.float32(1))))
    assert runtime.download(found)[0] == (x > 1).sum()


def test_a_functor_that_raises_fails_its_command():
    runtime = ek.Runtime(device="cpu")
    broken = ek.Functor("Bin", source="struct Bin;", cpu=lambda x: 1 // 0)
    with pytest.raises(ek.DeviceError, match="ZeroDivisionError"):
        run(runtime, ek.histogram(np.zeros(3, np.int32), np.zeros(3, np.int32), bin_of=broken))


def test_mistakes_are_named():
    a, b, one = np.zeros(4, np.int32), np.zeros(4, np.int32), np.zeros(1, np.int32)
    scratch = np.zeros(ek.PRIMITIVE_SCRATCH_BYTES, np.uint8)
    for make, message in [
        (lambda: ek.fill(a, 0.5), "`value` must be one value of the type int32"),
        (lambda: ek.fill(a, 2**31), "`value` must be one value"),
        (lambda: ek.fill(a, [1, 2]), "`value` must be one value"),
        (lambda: ek.fill(np.frombuffer(bytes(4), np.int32), 1), "read-only"),
        (lambda: ek.copy(a, b.view(np.float32)), "`copies` must have the type of `items`"),
        (lambda: ek.reduce(a, one, scratch=scratch, op="mean"), "`op` must be"),
        (lambda: ek.reduce(a, one, scratch=scratch, op=ABOVE), "An operator's `identity` must be one value"),
        (lambda: ek.select(a, b, one, scratch=scratch, count=3), "`count` must be a Buffer or an array"),
        (lambda: ek.select(a, b, one, scratch=None), "`scratch` has 0 bytes"),
        (lambda: ek.select(a, b, one, scratch=scratch, keep=replace(ABOVE, members=np.zeros(5))), "at most 32 bytes"),
        (lambda: ek.histogram(a, b, bin_of=(1, 1)), "a finite range that ascends"),
    ]:
        with pytest.raises(ek.InvalidArgument, match=message):
            make()
    with pytest.raises(TypeError, match="`keep` must be a Functor"):
        ek.select(a, b, one, scratch=scratch, keep=lambda x: x > 0)
