// Small task types through which tests see what an executor did. All cases share them, and so one compiled kernel.
#pragma once

#include <everkernel/for_each.hpp>
#include <everkernel/runtime.hpp>

#include <vector>

#include "tests/device/both_sides.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {

// clang-format off
EVERKERNEL_BOTH_SIDES(kProbeArguments,
  // Folds `streamed` and `read` into `bytes`, and `salt` into `hidden`, which no view declares. Order changes the result.
  struct MixArguments {
    Streamed<std::uint8_t> streamed;
    In<std::uint8_t> read;
    InOut<std::uint8_t> bytes;
    std::uint32_t* hidden;
    std::uint32_t salt;
    std::uint32_t tiles;
  };

  EVERKERNEL_PORTABLE void mix(const MixArguments& a, const std::uint8_t* streamed, Tile tile, int thread, int threads) {
    const Range range = tile.share(a.bytes.size());
    for (std::size_t i = range.begin + thread; i < range.end; i += threads) {
      std::uint32_t value = a.bytes[i] * 31 + a.salt + tile.iteration;
      for (std::size_t j = i; j < a.streamed.size(); j += a.bytes.size()) value = value * 5 + streamed[j];
      for (std::size_t j = i; j < a.read.size(); j += a.bytes.size()) value = value * 7 + a.read[j];
      a.bytes[i] = static_cast<std::uint8_t>(value);
    }
    if (a.hidden != nullptr && tile.index == 0 && thread == 0) *a.hidden = *a.hidden * 31 + a.salt;
  }

  // Counts its runs in log[0], appends `value` while there is room, and sets `stop` once it has run `limit` times.
  struct AppendArguments {
    InOut<std::uint32_t> log;
    std::uint32_t value;
    Out<std::uint32_t> stop;
    std::uint32_t limit;
  };

  EVERKERNEL_PORTABLE void append(const AppendArguments& a) {
    const std::uint32_t runs = ++a.log[0];
    if (runs < a.log.size()) a.log[runs] = a.value;
    if (!a.stop.empty()) a.stop[0] = runs >= a.limit ? 1 : 0;
  }

  // Each of its tiles adds 1 and the number of tiles to its own word. The first then waits for all others, for five
  // seconds at most, if it is given `ended` to count them in, and adds 1 to the last word if they came.
  struct CountedArguments {
    InOut<std::uint32_t> words;
    TileCount tiles;
    std::uint32_t* ended;
  };

  // Sets `flag` in the iterations whose bit, of 32, is set in `pattern`, and clears it in the others.
  struct FlagArguments {
    Out<std::uint32_t> flag;
    std::uint32_t pattern;
  };

  EVERKERNEL_PORTABLE void set_flag(const FlagArguments& a, Tile tile) { a.flag[0] = a.pattern >> tile.iteration % 32 & 1; }

  // Adds 3 times `from`, and the index, to `to`.
  struct TripleArguments {
    In<std::uint32_t> from;
    InOut<std::uint32_t> to;
    std::uint32_t tiles;
  };

  EVERKERNEL_PORTABLE void triple(const TripleArguments& a, Tile tile) {
    for_each_item<4>(
        tile, a.to.size(), [&](std::size_t i) { return a.to[i] + 3 * a.from[i]; },
        [&](std::size_t i, std::uint32_t value) { a.to[i] = value + static_cast<std::uint32_t>(i); });
  }

  // Adds the number of tiles to each of `counts`, or to the first size[0] of them.
  struct VisitArguments {
    InOut<std::uint32_t> counts;
    std::size_t tiles;
    In<std::uint32_t> size;
  };

  EVERKERNEL_PORTABLE void visit_counts(const VisitArguments& a, Tile tile, int thread, int threads) {
    const Range range = tile.share(a.size.empty() ? a.counts.size() : a.size[0]);
    for (std::size_t i = range.begin + thread; i < range.end; i += threads) a.counts[i] += tile.count;
  }

  // Raises one flag and waits for another, for five seconds at most. Adds one to `met` if it came.
  struct MeetArguments {
    std::uint32_t* raise;
    std::uint32_t* await;
    InOut<std::uint32_t> met;
  };

  template <int kValues>
  struct UnpackArguments {
    Out<std::uint32_t> out;
    std::uint32_t values[kValues];
  };

  // Breaks the ring's contract as told. Its CPU version throws.
  struct MisbehaveArguments {
    Constant<std::uint8_t> data;
    std::uint32_t commits;
    std::uint32_t acquires;
    std::uint32_t offset;
    std::uint32_t bytes;
    std::uint32_t stuck_threads;
  };
);
// clang-format on

using MediumArguments = UnpackArguments<24>;
using LargestArguments = UnpackArguments<1020>;
static_assert(sizeof(LargestArguments) == kMaxArgumentBytes);

/// A Runtime whose kernel holds the probes.
struct Probes {
  /// With several `blocks_per_sm`, a block type stands in for the streaming `mix`, and the kernel has only the probes
  /// up to `flag`, and `meet`.
  explicit Probes(Runtime with, int blocks_per_sm = 0);

  Buffer<std::uint32_t> words(std::size_t count) { return runtime.allocate<std::uint32_t>(count); }
  std::uint32_t first(const Span<std::uint32_t>& span) { return runtime.download(span.slice(0, 1))[0]; }
  [[nodiscard]] const TaskType<MixArguments>& mix(Scope scope) const { return mixes[static_cast<int>(scope)]; }

  Runtime runtime;
  std::vector<TaskType<MixArguments>> mixes;
  TaskType<AppendArguments> append;
  TaskType<VisitArguments> visit;
  TaskType<CountedArguments> counted;
  TaskType<FlagArguments> flag;
  TaskType<TripleArguments> triple;
  TaskType<MeetArguments> meet;
  TaskType<MediumArguments> unpack_medium;
  TaskType<LargestArguments> unpack_largest;
  TaskType<MisbehaveArguments> misbehave;
};

/// Probes whose kernel runs three blocks on each SM. On the CPU it is compiled, and each block gets a thread.
Probes crowded_probes(RuntimeOptions options);

/// Keeps a task running until the host lets it go.
class Latch {
 public:
  explicit Latch(Probes& probes);
  Latch(const Latch&) = delete;
  Latch& operator=(const Latch&) = delete;
  ~Latch() { open(); }

  /// Adds one to `met` once the latch is open.
  [[nodiscard]] Task task(const Span<std::uint32_t>& met) const;
  void await_entry() const;
  void open();

 private:
  TaskType<MeetArguments> meet_;
  Buffer<std::uint32_t> flags_;
};

}  // namespace everkernel::test
