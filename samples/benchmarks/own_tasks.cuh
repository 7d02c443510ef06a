// The types of own_tasks.cpp, written as a user would. For NVRTC, own_search.cuh comes before this.
#include <everkernel/for_each.hpp>

struct MapArguments {
  everkernel::In<std::uint32_t> places;  // Empty unless it gathers.
  everkernel::In<float> x;
  everkernel::InOut<float> y;
};

template <bool kGathers>
EVERKERNEL_PORTABLE float mapped(const MapArguments& on, std::size_t i) {
  return kGathers ? on.x[on.places[i]] : on.y[i] + 3 * on.x[i];
}

template <bool kGathers>
EVERKERNEL_PORTABLE void map_in_batches(const MapArguments& on, everkernel::Tile tile) {
  everkernel::for_each_item(
      tile, on.y.size(), [&](std::size_t i) { return mapped<kGathers>(on, i); },
      [&](std::size_t i, float value) { on.y[i] = value; });
}

struct SearchArguments {
  everkernel::In<std::uint32_t> neighbours;
  everkernel::InOut<int> levels;
  everkernel::InOut<std::uint32_t> queues;
  everkernel::InOut<std::uint32_t> sizes;
  everkernel::Out<std::uint32_t> done;
};

#ifdef __CUDACC__
template <bool kGathers, bool kInBatches>
struct Map {
  using Arguments = MapArguments;

  static __device__ void run(const Arguments& on, everkernel::Tile tile) {
    if constexpr (kInBatches) return map_in_batches<kGathers>(on, tile);
    const auto [begin, end] = tile.share(on.y.size());
    for (std::size_t i = begin + threadIdx.x; i < end; i += everkernel::kBlockThreads)
      on.y[i] = mapped<kGathers>(on, i);
  }
};

template <bool kBegins>
struct Search {
  using Arguments = SearchArguments;

  static __device__ void run(const Arguments& on, everkernel::Tile tile) {
    const unsigned thread = tile.index * everkernel::kBlockThreads + threadIdx.x;
    const unsigned threads = tile.count * everkernel::kBlockThreads;
    if constexpr (kBegins) {
      begin_search(thread, threads, on.levels.size(), on.levels.data(), on.queues.data(), on.sizes.data());
    } else {
      const unsigned size = expand_level(thread, threads, tile.iteration, on.levels.size(), on.neighbours.data(),
                                         on.levels.data(), on.queues.data(), on.sizes.data());
      if (thread == 0) on.done[0] = size == 0;
    }
  }
};
#endif
