"""A streaming task, declared in Python, that polls its input through a Handed view."""

import everkernel as ek
import numpy as np
import pytest

WORDS, LINKS = 1024, 8
SOURCE = """
#include <cuda/atomic>
#include <everkernel/hand_off.hpp>
struct Link {
  struct Arguments { everkernel::Handed<unsigned> input; everkernel::Out<unsigned> output; };
  using Word = cuda::atomic_ref<unsigned, cuda::thread_scope_device>;

  static __device__ void load(const Arguments&, everkernel::LoadingTile&) {}

  static __device__ void run(const Arguments& on, everkernel::StreamingTile& tile) {
    const auto at = tile.index * everkernel::kStreamingThreads + tile.thread;
    unsigned value = 0;
    if (!on.input.empty()) {
      Word word(const_cast<unsigned&>(on.input[on.input.bytes() / 4 - 1 - at]));
      tile.wait_until([&] { return (value = word.load(cuda::memory_order_relaxed)) != 0; });
      value += 1;
    }
    Word(on.output[at]).store(value, cuda::memory_order_relaxed);
  }
};"""


def on_cpu(on, tile):
    part = tile.share(len(on.output))
    on.output[part] = on.input[::-1][part] + 1 if len(on.input) > 0 else 0


@pytest.fixture
def link():
    """Reverses the words and adds one to each. Without an input it clears the output."""
    fields = {"input": ek.Handed(np.uint32), "output": ek.Out(np.uint32)}
    return ek.TaskType(
        "Link",
        source=SOURCE,
        arguments=fields,
        scope="streaming",
        tiles=lambda on, _: len(on.output) // 256,
        cpu=on_cpu,
    )


def test_chain_gets_each_runs_own_values(runtime, link):
    first = np.arange(1, WORDS + 1, dtype=np.uint32)
    values, links = runtime.upload(first), runtime.allocate((LINKS, WORDS), np.uint32)
    graph = ek.Graph()
    graph.add(link(input=None, output=links))
    graph.add(link(input=values, output=links[:1]))
    for at in range(1, LINKS + 1):
        graph.add(link(input=(links[at - 1 : at], True), output=links[at : at + 1] if at < LINKS else values))
    runtime.submit(runtime.compile(graph), runs=5)
    assert np.array_equal(runtime.download(values), first[::-1] + 5 * (LINKS + 1))


def test_on_a_gpu_only_a_polled_view_skips_the_wait_for_its_writer(link):
    runtime = ek.Runtime(compile_for=90)
    first, second, third = (runtime.allocate(WORDS, np.uint32) for _ in range(3))

    def change_to_a_plain_view(polled):
        graph = ek.Graph()
        graph.add(link(input=None, output=second))
        graph.add(link(input=first, output=second))
        reader = graph.add(link(input=(second, polled), output=third))
        runtime.submit(runtime.compile(graph), changes={reader: link(input=second, output=third)})

    change_to_a_plain_view(polled=False)
    with pytest.raises(ek.InvalidArgument, match=r"task 1 \(Link\)"):
        change_to_a_plain_view(polled=True)


def test_no_other_view_can_be_polled(link):
    with pytest.raises(ek.InvalidArgument, match=r"`output` must be a Buffer.*not tuple"):
        link(input=None, output=(np.zeros(4, np.uint32), True))
