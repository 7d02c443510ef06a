// One level of a breadth-first search, for a task and for an ordinary kernel alike.
#ifdef __CUDACC__
/// `queues` holds this level's vertices in one half and takes the next level's in the other. `sizes` has three counts,
/// which take turns: this level's, the next's, and one to clear. Returns this level's.
__device__ inline unsigned expand_level(unsigned thread, unsigned threads, unsigned level, unsigned vertices,
                                        const unsigned* neighbours, int* levels, unsigned* queues, unsigned* sizes) {
  const unsigned size = sizes[level % 3];
  if (thread == 0) sizes[(level + 2) % 3] = 0;
  for (unsigned i = thread; i < 4 * size; i += threads) {
    const unsigned found = neighbours[4 * queues[level % 2 * vertices + i / 4] + i % 4];
    if (levels[found] >= 0 || atomicCAS(levels + found, -1, static_cast<int>(level) + 1) != -1) continue;
    queues[(level + 1) % 2 * vertices + atomicAdd(sizes + (level + 1) % 3, 1U)] = found;
  }
  return size;
}

__device__ inline void begin_search(unsigned thread, unsigned threads, unsigned vertices, int* levels, unsigned* queues,
                                    unsigned* sizes) {
  for (unsigned i = thread; i < vertices; i += threads) levels[i] = i == 0 ? 0 : -1;
  if (thread < 3) sizes[thread] = thread == 0 ? 1 : 0;
  if (thread == 0) queues[0] = 0;
}
#endif
