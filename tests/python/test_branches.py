"""Loops, conditions and counted tiles from Python: a breadth-first search in one submit."""

import gc

import everkernel as ek
import numpy as np
import pytest

# One tile for each vertex of the frontier, on a path that wraps around.
EXPAND = """
struct Expand {
  struct Arguments {
    everkernel::TileCount size;
    everkernel::In<int> frontier;
    everkernel::InOut<int> levels;
  };
  static __device__ void run(const Arguments& on, everkernel::Tile tile) {
    const int count = on.levels.size(), vertex = (on.frontier[tile.index] + count + 2 * threadIdx.x - 1) % count;
    if (threadIdx.x < 2 && on.levels[vertex] < 0) on.levels[vertex] = tile.iteration + 1;
  }
};"""
COLLECT = """
struct Collect {
  struct Arguments { everkernel::In<int> levels; everkernel::Out<int> frontier; everkernel::Out<unsigned> size, done; };
  static __device__ void run(const Arguments& on, everkernel::Tile tile) {
    if (threadIdx.x != 0) return;
    unsigned size = 0;
    for (int i = 0; i < on.levels.size(); ++i) {
      if (on.levels[i] == tile.iteration + 1) on.frontier[size++] = i;
    }
    on.size[0] = size;
    on.done[0] = size == 0;
  }
};"""


def expand_on_cpu(on, tile):
    for vertex in (on.frontier[tile.index] + np.array([-1, 1])) % len(on.levels):
        if on.levels[vertex] < 0:
            on.levels[vertex] = tile.iteration + 1


def collect_on_cpu(on, tile):
    found = np.flatnonzero(on.levels == tile.iteration + 1)
    on.frontier[: len(found)] = found
    on.size[0], on.done[0] = len(found), len(found) == 0


def search(runtime, vertices, wanted=1, **limit):
    fields = {"size": ek.TileCount(), "frontier": ek.In(np.int32), "levels": ek.InOut(np.int32)}
    expand = ek.TaskType("Expand", source=EXPAND, arguments=fields, cpu=expand_on_cpu)
    fields = {"levels": ek.In(np.int32), "frontier": ek.Out(np.int32)}
    fields |= {"size": ek.Out(np.uint32), "done": ek.Out(np.uint32)}
    collect = ek.TaskType("Collect", source=COLLECT, arguments=fields, cpu=collect_on_cpu, tiles=lambda *_: 1)

    levels = runtime.upload(np.int32([0] + [-1] * (vertices - 1)))
    arrays = {"levels": levels, "frontier": runtime.allocate(2, np.int32), "size": runtime.upload(np.uint32([1]))}
    done = runtime.allocate(1, np.uint32)
    graph = ek.Graph()
    # Nothing else holds the condition's word.
    with graph.when(runtime.upload(np.uint32([wanted]))), graph.repeat(until=done, **limit):
        graph.add(expand(**arrays))
        graph.add(collect(done=done, **arrays))
    program = runtime.compile(graph)
    del graph
    gc.collect()
    runtime.park()
    runtime.submit(program)
    return runtime.download(levels).tolist()


def test_a_search_runs_to_its_end_or_its_limit_or_not_at_all(runtime):
    assert search(runtime, 21) == [min(vertex, 21 - vertex) for vertex in range(21)]
    assert search(runtime, 7, runs=2) == [0, 1, 2, -1, -1, 2, 1]
    assert search(runtime, 3, wanted=0) == [0, -1, -1]


def test_bad_words_are_refused_and_an_exception_ends_the_body():
    runtime, graph = ek.Runtime(device="cpu", sms=2), ek.Graph()
    with pytest.raises(ek.InvalidArgument, match="must hold uint32"), graph.when(np.zeros(1, np.float32)):
        pass
    with pytest.raises(ek.InvalidArgument, match="`until`, `runs` or both"), graph.repeat():
        pass
    with pytest.raises(ek.InvalidArgument, match="has not been ended"), graph.repeat(runs=2):
        runtime.compile(graph)
    runtime.submit(runtime.compile(graph)).wait()


def test_several_graphs_take_one_kernel_even_if_only_the_last_has_a_branch():
    runtime, plain, branching = ek.Runtime(device="cpu", sms=2), ek.Graph(), ek.Graph()
    keys = np.uint32([3, 1, 2])
    sort = ek.sort_keys(keys, scratch=runtime.allocate(ek.sort_scratch_bytes(3, np.uint32)))
    plain.add(sort)
    with branching.when(np.zeros(1, np.uint32)):
        branching.add(sort)
    programs = runtime.compile([plain, branching])
    assert runtime.statistics().kernel_builds == 1
    for program, expected in (programs[1], [3, 1, 2]), (programs[0], [1, 2, 3]):
        runtime.submit(program).wait()
        assert keys.tolist() == expected


def test_a_step_takes_no_loop(saved_tiny_model):
    def add_loop(graph, _):
        with graph.repeat(runs=2):
            pass

    model = ek.Model.load(ek.Runtime(device="cpu", sms=2), saved_tiny_model)
    with pytest.raises(ek.InvalidArgument, match="`before_sampling` cannot add a loop"):
        ek.Decoder(model, cache_tokens=64, before_sampling=add_loop)
