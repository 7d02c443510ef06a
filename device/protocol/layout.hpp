// The memory that host and kernel share. docs/design.md gives the rules by which they use it.
#pragma once

#include <everkernel/tile.hpp>

// Only a dynamic kernel has code for what the device decides: branches, the numbers of iterations, and tiles that are
// counted or claimed. The JIT asks for one unless the tasks are all the library's and no Graph has a branch, so a
// Decoder does not pay for it. The CPU executor is always dynamic.
#ifndef __CUDACC_RTC__
#define EVERKERNEL_DYNAMIC
#endif

// The JIT defines this only for a kernel of which several blocks share an SM. That has no streaming types, and each of
// its blocks counts as an SM in the protocol.
#ifndef EVERKERNEL_BLOCKS_PER_SM
#define EVERKERNEL_BLOCKS_PER_SM 1
#endif

namespace everkernel::detail {

using Byte = unsigned char;

inline constexpr bool kSharesSm = EVERKERNEL_BLOCKS_PER_SM > 1;

inline constexpr int kMaxSms = 1024;
inline constexpr int kCacheLine = 128;
/// The shared memory that the kernel keeps for itself, and the fewest stages that it leaves the ring.
inline constexpr int kReservedSharedBytes = 5888;
inline constexpr int kLeastStages = 4;

EVERKERNEL_PORTABLE constexpr std::size_t round_up(std::size_t value, std::size_t step) {
  return (value + step - 1) / step * step;
}

/// Numbers only grow, and wrap, so they are compared by signed difference.
EVERKERNEL_PORTABLE constexpr bool reached(std::uint32_t value, std::uint32_t target) {
  return static_cast<std::int32_t>(value - target) >= 0;
}

// Programs

/// A task's counter grows by `signals` in each run of its Program.
struct Wait {
  std::uint16_t task;
  std::uint16_t signals;
};

/// Each task has a cache line, with its counter at the start and the claims of its tiles further on.
inline constexpr int kCounterStride = kCacheLine / sizeof(std::uint32_t);
inline constexpr int kClaimsOffset = kCounterStride / 2;

inline constexpr std::uint32_t kMaxTiles = 1U << 31;
/// In the place of a number of tiles, this plus an offset names the TileCount among the task's arguments.
inline constexpr std::uint32_t kCountedTiles = kMaxTiles + 1;

/// One SM's part of a task: `tile`, and then those that it claims, or else `tile + stride` and so on, below `tiles`.
/// There may be none.
struct alignas(16) Instruction {
  static constexpr int kMaxWaits = 6;
  static constexpr int kMaxLoadWaits = 3;

  // A round is one run of one segment of a command by all SMs.
  static constexpr std::uint16_t kAfterRound = 1;       // Waits until all SMs have ended the previous round.
  static constexpr std::uint16_t kLoadsAfterRound = 2;  // So does the loader.
  static constexpr std::uint16_t kEndsRound = 4;
  static constexpr std::uint16_t kSignals = 8;
  static constexpr std::uint16_t kWholeBlock = 16;
  static constexpr std::uint16_t kWholeGrid = 32;
  static constexpr std::uint16_t kLeave = 64;
  static constexpr std::uint16_t kSolo = 128;        // Its command is solo.
  static constexpr std::uint16_t kAnnounces = 256;   // Tells the host while it runs, in case it faults.
  static constexpr std::uint16_t kLaps = 512;        // The only task of a loop that has a word to test.
  static constexpr std::uint16_t kCompletes = 1024;  // Tells the host that its command has completed, for the herald.

  std::uint16_t variant;
  std::uint16_t flags;
  std::uint16_t task;
  std::uint16_t argument_bytes;
  union {
    std::uint32_t argument_offset;  // In a Program.
    std::uint32_t iteration;        // In a Work, where the clerk has found the arguments.
  };
  std::uint32_t tile;
  std::uint32_t stride;
  std::uint32_t tiles;
  std::uint16_t waits;
  std::uint16_t load_waits;
  Wait wait[kMaxWaits];
  Wait load_wait[kMaxLoadWaits];

  EVERKERNEL_PORTABLE bool has(std::uint16_t flag) const { return (flags & flag) != 0; }
};
static_assert(sizeof(Instruction) == 64);

/// Branches cut a Program into segments. It starts with one of these for each SM in each segment, and then has its
/// Branches.
struct alignas(16) InstructionList {
  const Instruction* instructions;
  std::uint32_t* counters;
  const Byte* arguments;
  std::uint32_t count;
  std::uint32_t runs;  // Begun by this SM so far.
};

inline constexpr std::uint32_t kEndlessRuns = 0xFFFFFFFF;
inline constexpr int kMaxLoopDepth = 4;

/// What follows a segment that is not the last. The end of a loop goes back to `target` while its word is zero, and a
/// condition goes on to `target` if its word is zero. Else the next segment follows.
struct alignas(8) Branch {
  const std::uint32_t* word;  // May be null.
  std::uint32_t runs;         // The most iterations of the loop that ends here, or 0 if none does.
  std::uint16_t target;
  std::uint16_t depth;  // The loops around the segment.

  [[nodiscard]] EVERKERNEL_PORTABLE bool ends_loop() const { return runs != 0; }
};

// Commands

/// Other arguments for one task. A Program's command has a table of these at the start of its body.
struct alignas(16) ChangeEntry {
  std::uint32_t task;
  std::uint32_t offset;  // In the body.
  std::uint32_t tiles;
};

struct alignas(16) Command {
  InstructionList* program;    // Null for a single task.
  const std::uint32_t* until;  // May be null.
  std::uint32_t runs;
  std::uint32_t launch;  // The earliest launch that may run it.
  std::uint32_t body_bytes;
  std::uint16_t changes;
  std::uint16_t settled;  // The host has seen all earlier commands complete.
  // A single task. Its arguments are in the body if they do not fit here.
  std::uint32_t tiles;
  std::uint16_t variant;
  std::uint16_t flags;
  std::uint16_t argument_bytes;
  std::uint16_t branches;  // Of a Program.
  alignas(16) Byte arguments[80];

  /// One run of a single task with at most one tile. The SM that faces the host runs it and ends the round for all, so
  /// nothing waits for a trip through device memory.
  EVERKERNEL_PORTABLE bool is_solo() const { return (flags & Instruction::kSolo) != 0; }
};
static_assert(sizeof(Command) == 128);

inline constexpr int kQueueSlots = 64;
inline constexpr int kHeadWords = sizeof(Command) / sizeof(std::uint32_t);
inline constexpr std::size_t kBodyBytes = 17 * 1024;

/// Each word holds four bytes of a Command under its number, so one read both finds and fetches it.
using Head = std::uint64_t[kHeadWords];

struct alignas(2 * kCacheLine) Slot {
  Head head;
  Byte body[kBodyBytes];
};

/// In pinned host memory. Each word has one writer at a time.
struct HostQueue {
  alignas(kCacheLine) std::uint32_t tail;             // Host: the last command submitted.
  alignas(kCacheLine) std::uint32_t park;             // Host: launches up to this one should leave.
  alignas(kCacheLine) std::uint32_t leaving;          // Relay: the last launch that stopped taking commands.
  alignas(kCacheLine) std::uint32_t completed;        // Herald, or a signal: the last command completed.
  alignas(kCacheLine) std::uint64_t inside[kMaxSms];  // Each SM: the Status of the task that it announces, or 0.
  Slot slots[kQueueSlots];
};

// Faults

/// What an SM was doing when it last said so.
enum class Stall : std::uint8_t {
  none,
  running,
  task,
  round,
  gate,
  loader,
  stage,
  free_stage,
  peers,
  bad_copy,
  unread_stages,
  exception,
};

struct Status {
  std::uint32_t command;
  std::uint32_t task;
  std::uint32_t other_task;
  Stall stall;

  EVERKERNEL_PORTABLE std::uint64_t word() const {
    return std::uint64_t{command} << 32 | task << 18 | other_task << 4 | static_cast<std::uint32_t>(stall);
  }
  EVERKERNEL_PORTABLE static Status from(std::uint64_t word) {
    const auto low = static_cast<std::uint32_t>(word);
    return {static_cast<std::uint32_t>(word >> 32), low >> 18, low >> 4 & 0x3FFF, static_cast<Stall>(low & 15)};
  }
};

/// The first index beyond a view's end, with RuntimeOptions::check_indices.
struct StrayIndex {
  static constexpr std::uint32_t kNoArgument = kMaxArgumentBytes;

  std::uint64_t claimed;
  std::uint64_t status;  // Of the task. It is not 0 once the rest has been written.
  std::uint64_t variant;
  std::uint64_t offset;  // Of the view in the arguments.
  std::uint64_t index;
  std::uint64_t size;
};

/// What the host reads when a command is slow to complete.
struct Health {
  std::uint64_t progress;
  std::uint64_t aborted;
  std::uint64_t resident;
  std::uint64_t closing;           // The host wants no further run of a repeat or loop that has no limit.
  std::uint64_t compute[kMaxSms];  // Status words.
  std::uint64_t loader[kMaxSms];
  StrayIndex stray;
};

/// The last command completed, and the rounds ended until then. A launch starts from here.
struct Cursor {
  std::uint32_t command;
  std::uint32_t rounds;

  EVERKERNEL_PORTABLE std::uint64_t word() const { return std::uint64_t{command} << 32 | rounds; }
  EVERKERNEL_PORTABLE static Cursor from(std::uint64_t word) {
    return {static_cast<std::uint32_t>(word >> 32), static_cast<std::uint32_t>(word)};
  }
};

/// The last SM faces the host: it has the relay and the herald. This is what its jobs tell each other, in its shared
/// memory.
struct Mailbox {
  Head latest;              // The last command relayed.
  std::uint32_t ended;      // The last solo command that has run.
  std::uint32_t told;       // The last command that the host knows to have completed.
  std::uint32_t told_at;    // In cycles.
  std::uint32_t completed;  // The last that the herald is through with.
  std::uint32_t leave;      // As in Control.
};

/// In device memory, and kept between launches.
struct Control {
  alignas(kCacheLine) std::uint32_t arrived;  // Grows by one as each SM ends a round.
  alignas(kCacheLine) std::uint32_t verdict;  // Twice the rounds ended, plus one if a body or a command is to run.
  alignas(kCacheLine) std::uint64_t cursor;
  std::uint32_t claims;                     // Of the tiles of a single task.
  alignas(kCacheLine) std::uint32_t leave;  // The launch that is to exit now.
  alignas(kCacheLine) std::uint64_t gate;   // Twice the entries into grid tasks, plus one once it is shut.
  alignas(kCacheLine) std::uint64_t laps;   // See LapMeeting.
  alignas(kCacheLine) Health health;
};

struct DeviceQueue {
  Control control;
  Slot slots[kQueueSlots];
};

// Traces

/// One SM's run, or load, of its tiles of one task.
struct alignas(8) TraceRecord {
  std::uint64_t ns;  // The timer and the SM's cycles at one moment, soon after the end.
  std::uint64_t cycles;
  std::uint64_t began;  // In cycles.
  std::uint64_t ended;
  std::uint64_t bytes;
  std::uint32_t launch;
  std::uint32_t command;
  std::uint32_t round;
  std::uint16_t task;
  std::uint16_t variant;
};

/// Each SM has these two rings of records.
enum class Track : std::uint8_t { runs, loads };

EVERKERNEL_PORTABLE constexpr std::uint32_t track_number(std::uint32_t sm, Track track) {
  return 2 * sm + static_cast<std::uint32_t>(track);
}

struct alignas(8) TrackCursor {
  std::uint32_t next;
  std::uint32_t wrapped;
};

struct TraceMemory {
  TraceRecord* records;
  TrackCursor* cursors;
  std::uint32_t capacity;  // Of each track; 0 without a trace.
};

/// The kernel's parameter.
struct Launch {
  HostQueue* host;
  DeviceQueue* device;
  std::uint32_t number;
  std::uint32_t sms;
  std::uint64_t idle_ns;
  std::uint64_t longest_stay_ns;
  std::uint64_t deadline_ns;
  TraceMemory trace;
};

inline constexpr std::size_t kStagedArgumentBytes = 176;

/// An instruction with all that is needed to run it, as the clerk hands it to its SM.
struct Work {
  Instruction instruction;
  std::uint32_t* counters;
  const Byte* arguments;
  std::uint32_t command;
  std::uint32_t round;                            // The rounds before this one.
  std::uint32_t run;                              // Of the Program, counting this one.
  std::uint32_t number;                           // In its SM's stream. The kernel keeps it here and not in a register.
  alignas(16) Byte staged[kStagedArgumentBytes];  // A copy of the arguments, if they fit.
};
static_assert(sizeof(Work) == 272);

}  // namespace everkernel::detail
