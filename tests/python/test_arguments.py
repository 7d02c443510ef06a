"""Arguments that only Python declares, vector types, and changes of single arguments."""

import gc
import weakref

import everkernel as ek
import numpy as np
import pytest

MOVE = """
struct Move {
  static __device__ void run(const Arguments& on, everkernel::Tile tile) {
    const auto [begin, end] = tile.share(on.to.size());
    for (auto i = begin + threadIdx.x; i < end; i += everkernel::kBlockThreads) {
      const float4 p = on.points[i];
      on.to[i] = make_float2(on.scale[0] * p.x + on.shift.x, on.scale[1] * p.w + on.shift.z);
    }
  }
};"""
POINTS = np.arange(4000, dtype=np.float32).reshape(1000, 4)


def move_on_cpu(on, tile):
    part = tile.share(len(on.to))
    on.to[part] = on.points[part, ::3] * on.scale + on.shift[::2]


def make_move():
    fields = {"scale": [np.float32] * 2, "shift": "float3", "points": ek.In("float4"), "to": ek.Out("float2")}
    return ek.TaskType(
        "Move", source=MOVE, arguments=fields, tiles=lambda on, _: len(on.to) // 300 + 1, cpu=move_on_cpu
    )


@pytest.fixture
def checking():
    return ek.Runtime(device="cpu", sms=2, check_architecture=90)


def test_struct_is_declared_once_and_single_arguments_change(device):
    runtime = ek.Runtime(device=device, check_architecture=90 if device == "cpu" else 0)
    points, to = runtime.upload(POINTS), runtime.allocate((1000, 2), np.float32)
    task = make_move()(scale=[1, 2], shift=(3, 4, 5), points=points, to=to)
    graph = ek.Graph()
    moved = graph.add(task)
    program = runtime.compile(graph)

    def result(work, **options):
        runtime.submit(work, **options)
        return runtime.download(to)

    corners = POINTS[:, ::3]
    assert np.array_equal(result(program, changes={moved: {"scale": np.float64([7, 8])}}), corners * [7, 8] + [3, 5])
    assert np.array_equal(result(program, changes={moved: {"shift": [0, 0, 1]}}), corners * [1, 2] + [0, 1])
    assert np.array_equal(result(program), corners * [1, 2] + [3, 5])

    expected = runtime.download(to)
    expected[990:] = corners[:10] + np.float32([3, 5])
    assert np.array_equal(result(task.replace(to=to[990:]).replace(scale=(1, 1))), expected)
    assert np.array_equal(result(task.replace(to=None)), expected)
    assert np.array_equal(result(task), corners * [1, 2] + [3, 5])


def test_replaced_task_keeps_just_its_own_arrays():
    arrays = [np.zeros((1, 4), np.float32), np.zeros((1, 2), np.float32), np.zeros((1, 2), np.float32)]
    watched = [weakref.ref(array) for array in arrays]
    first = make_move()(scale=[1, 1], shift=[0, 0, 0], points=arrays[0], to=arrays[1])
    second = first.replace(to=arrays[2]).replace(scale=[2, 2])

    def alive():
        gc.collect()
        return [each() is not None for each in watched]

    del arrays
    assert alive() == [True, True, True]
    del first
    assert alive() == [True, False, True]
    del second
    assert alive() == [False, False, False]


def misaligned(floats):
    array = np.zeros(floats + 4, np.float32)
    return array[(4 - array.ctypes.data % 16) // 4 % 4 :][:floats]


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"scales": [1, 1]}, TypeError, r"takes the arguments \['scale', 'shift', 'points', 'to'\], not \['scales'\]"),
        ({"scale": [1, 2, 3]}, ek.InvalidArgument, "`scale` takes a list of 2"),
        ({"scale": np.array(1.0)}, ek.InvalidArgument, "`scale` takes a list of 2"),
        ({"shift": [1, "2", 3]}, ek.InvalidArgument, "`shift.y` is of the type float32"),
        ({"points": np.zeros((4, 3), np.float32)}, ek.InvalidArgument, r"`points` holds float4.*not \(4, 3\)"),
        ({"points": np.zeros(6, np.float32)}, ek.InvalidArgument, r"`points` holds float4.*not \(6,\)"),
        ({"points": np.zeros((2, 4), np.int32)}, ek.InvalidArgument, "`points` must hold float32"),
        ({"points": misaligned(8)}, ek.InvalidArgument, "`points` holds float4, so it must be aligned to 16"),
    ],
)
def test_wrong_change_is_named(change, error, cause):
    task = make_move()(scale=[1, 1], shift=[0, 0, 0], points=None, to=None)
    with pytest.raises(error, match=cause):
        task.replace(**change)


def test_built_in_task_says_that_it_cannot_be_changed_so():
    task = ek.sort_keys(
        np.zeros(4, np.int32), scratch=ek.Runtime(device="cpu").allocate(ek.sort_scratch_bytes(4, "i4"))
    )
    with pytest.raises(TypeError, match="Make a built-in task anew"):
        task.replace(descending=True)


def test_host_array_in_a_change_is_refused_on_a_gpu(gpu):
    runtime = ek.Runtime(device=gpu)
    graph = ek.Graph()
    moved = graph.add(make_move()(scale=[1, 1], shift=[0, 0, 0], points=None, to=None))
    with pytest.raises(ek.InvalidArgument, match="`points` is in ordinary host memory"):
        runtime.submit(runtime.compile(graph), changes={moved: {"points": POINTS}})


def vectors():
    """Each of CUDA's vector types as a value, after a byte that upsets its alignment, and as a view."""
    integers = [sign + name for sign in ("", "u") for name in ("char", "short", "int", "long", "longlong")]
    return [
        {name + key: field for key, field in {"_pad": np.uint8, "_value": name, "_view": ek.In(name)}.items()}
        for component in [*integers, "float", "double"]
        for name in (f"{component}{length}" for length in range(1, 5))
    ]


ALL_KINDS = """
#include <cuda/std/type_traits>
template <class Field, class Expected>
constexpr bool is = cuda::std::is_same_v<cuda::std::remove_cvref_t<Field>, Expected>;
template <int kAny>
struct Kinds {
  struct Shared { int word; };
  static __device__ void run(const Arguments& on, everkernel::Tile, Shared&) {
    static_assert(is<decltype(on.flag), bool> && is<decltype(on.count), std::uint32_t>);
    static_assert(is<decltype(on.half), everkernel::Fp16>);
    static_assert(is<decltype(on.inner[1].taps), std::int16_t[2][3]> && is<decltype(on.inner[0].raw), double*>);
    static_assert(is<decltype(on.weights), everkernel::Constant<everkernel::Bf16>>);
    static_assert(is<decltype(on.any), everkernel::InOut<void>>);
    static_assert(is<decltype(on.handed), everkernel::Handed<std::int64_t>>);
    static_assert(is<decltype(on.waves), everkernel::Streamed<float2>>);
    using Record = cuda::std::remove_cvref_t<decltype(on.records[0])>;
    static_assert(is<decltype(Record::at), float[3]> && __INTADDR__(&((Record*)0)->at) == 4);
    static_assert(is<decltype(Record::more.id), std::uint8_t> && __INTADDR__(&((Record*)0)->more.id) == 24);
  }
};"""


def test_every_kind_of_field_reaches_the_device_as_declared(checking):
    record = [("class", "u1"), ("two words", "u1"), ("at", "f4", 3), ("mass", "f8"), ("more", [("id", "u1")])]
    fields = {
        "flag": bool,
        "count": np.uint32,
        "half": np.float16,
        "inner": [{"taps": [[np.int16] * 3] * 2, "raw": ek.Pointer(float)}] * 2,
        "weights": ek.Constant(ek.bfloat16),
        "any": ek.InOut(),
        "handed": ek.Handed(int),
        "waves": ek.Streamed(np.complex64),
        "records": ek.Out(np.dtype(record, align=True)),
        "packed": ek.In(np.dtype(record)),
    }
    # The compiler compares the place and size of each field with the host's, but of only so many in one type.
    groups = [{key: field for each in vectors()[first::2] for key, field in each.items()} for first in range(2)]
    nothing = "struct Nothing { static __device__ void run(const Arguments&, everkernel::Tile) {} };"
    types = [ek.TaskType("Nothing", source=nothing, arguments=group) for group in [{}, *groups]]
    types.append(ek.TaskType("Kinds", source=ALL_KINDS, parameters=["1"], arguments=fields))

    def blank(field):
        if isinstance(field, dict):
            return {key: blank(inner) for key, inner in field.items()}
        if isinstance(field, list):
            return [blank(inner) for inner in field]
        return [0] * int(field[-1]) if isinstance(field, str) else 0 if isinstance(field, type) else None

    checking.prepare([kind(**blank(group)) for kind, group in zip(types, [{}, *groups, fields], strict=True)])
    assert checking.kernel_report().registers > 0


OWN_STRUCT = """
struct Loose { float parts[4]; };
struct Arguments { everkernel::In<Loose> loose; everkernel::In<float4> tight; };
struct Own { static __device__ void run(const Arguments&, everkernel::Tile) {} };"""


def test_compiler_tells_the_alignment_of_the_sources_own_structs_also_through_the_cache(device, tmp_path, monkeypatch):
    monkeypatch.setenv("EVERKERNEL_CACHE_DIR", str(tmp_path))
    quad = np.dtype([("parts", "f4", 4)])
    fields = {"loose": ek.In(quad), "tight": ek.In(quad)}
    own = ek.TaskType("Own", source=OWN_STRUCT, arguments=fields, cpu=lambda *_: None)
    for from_cache in False, True:
        runtime = ek.Runtime(device=device, check_architecture=90 if device == "cpu" else 0)
        runtime.add_type(own)
        assert runtime.kernel_report().from_cache == from_cache
        floats = runtime.allocate(8, np.float32)
        shifted = floats[1:5].view(quad)
        runtime.submit(own(loose=shifted, tight=floats.view(quad))).wait()
        with pytest.raises(ek.InvalidArgument, match=r"type Own, `tight` is misaligned.* 16 bytes"):
            runtime.submit(own(loose=None, tight=shifted))


def test_source_with_its_own_struct_is_still_compared_with_the_hosts(checking):
    with pytest.raises(ek.CompileError, match="its argument tight,"):
        checking.add_type(ek.TaskType("Own", source=OWN_STRUCT, arguments={"tight": ek.In("float4")}))


def test_checked_index_names_its_argument_on_a_gpu(gpu):
    runtime = ek.Runtime(device=gpu, check_indices=True)
    points, to = runtime.upload(POINTS), runtime.allocate((1000, 2), np.float32)
    task = runtime.add_type(make_move())(scale=[1, 1], shift=[0, 0, 0], points=points, to=to)
    with pytest.raises(ek.DeviceError, match=r"Index 999 is out of range in task 0 \(Move\): `points` has 999 el"):
        runtime.submit(task.replace(points=points[:999])).wait()
    runtime.submit(task)
    assert np.array_equal(runtime.download(to), POINTS[:, ::3])


def test_a_type_sets_its_blocks_and_its_compiler_options(checking):
    source = """struct Idle {
      static __device__ void run(const Arguments& on, everkernel::Tile tile) { int idle; on.y[tile.index] = 1; }
    };"""
    arguments = {"y": ek.Out("f4")}
    with pytest.raises(ek.CompileError, match="never referenced"):
        checking.add_type(
            ek.TaskType("Idle", source=source, arguments=arguments, compiler_options=["--diag-error=177"])
        )
    checking.add_type(ek.TaskType("Idle", source=source, arguments=arguments, blocks_per_sm=2))
    assert checking.kernel_report().blocks_per_sm == 2


def test_a_type_with_fast_math_gets_its_declared_struct(checking):
    source = """struct Root {
      static_assert(&sqrtf != &::sqrtf);
      static __device__ void run(const Arguments& on, everkernel::Tile) { on.y[0] = sqrtf(on.x); }
    };"""
    checking.add_type(ek.TaskType("Root", source=source, arguments={"x": "f4", "y": ek.Out("f4")}, fast_math=True))
    assert checking.statistics().kernel_builds == 1


@pytest.mark.parametrize("fields", [{"new": np.int32}, {"inner": {"default": ek.In()}}, {"a.b": np.int32}])
def test_a_name_that_cpp_cannot_take_is_refused_without_a_compiler(fields):
    with pytest.raises(ek.InvalidArgument, match=r'"(new|inner\.default|a\.b)" cannot be the name of an argument'):
        ek.TaskType("Own", source="struct Own;", arguments=fields)
