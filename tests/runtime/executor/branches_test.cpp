// Loops and conditions in a Graph.
#include <array>
#include <atomic>
#include <numeric>
#include <random>
#include <thread>

#include "kernels/clear/clear.hpp"
#include "runtime/executor/engine.hpp"
#include "tests/runtime/executor/probes.hpp"

namespace everkernel::test {
namespace {

using ::testing::ElementsAre;

/// A random Graph, and the same as plain loops and ifs. Its tasks mix the bytes of an arena, or set its flags.
class RandomProgram {
 public:
  static constexpr std::size_t kBytes = 512;
  static constexpr std::size_t kFlags = 3;

  RandomProgram(std::uint32_t seed, std::uint32_t sms) : random_(seed), sms_(sms) { body_ = pick_body(0); }

  void add_to(Graph& graph, Probes& probes, Span<std::uint8_t> arena) const { add(body_, graph, probes, arena); }
  void run(Span<std::uint8_t> arena, std::uint32_t iteration) const { run(body_, arena, iteration); }

 private:
  enum class Kind : std::uint8_t { mix, flag, loop, condition };

  struct Statement {
    Kind kind;
    Scope scope;
    std::uint32_t flag;  // A loop has no `until` if this is kFlags.
    std::uint32_t bits;
    std::uint32_t count;  // Of tiles, or of runs.
    std::vector<Statement> body{};
  };

  std::uint32_t below(std::uint32_t limit) { return random_() % limit; }

  std::vector<Statement> pick_body(int depth) {
    std::vector<Statement> body(depth == 0 ? 2 + below(5) : below(4));
    for (Statement& statement : body) {
      const auto kind = static_cast<Kind>(std::array{0, 0, 0, 1, 1, 2, 2, 3}[below(depth < 4 ? 8 : 5)]);
      statement = {kind, static_cast<Scope>(below(3)), below(kFlags + (kind == Kind::loop ? 1 : 0)),
                   static_cast<std::uint32_t>(random_()), kind == Kind::loop ? 1 + below(4) : below(2 * sms_ + 2)};
      if (kind >= Kind::loop) statement.body = pick_body(depth + 1);
    }
    return body;
  }

  static Span<std::uint32_t> flag_of(const Statement& statement, Span<std::uint8_t> arena) {
    return arena.slice(kBytes).as<std::uint32_t>().slice(statement.flag, 1);
  }

  /// Three different ones of the arena's eight parts.
  static MixArguments mix_of(const Statement& statement, Span<std::uint8_t> arena) {
    const auto part = [&](std::uint32_t step) { return arena.slice((statement.bits + step) % 8 * 64, 64); };
    return {part(1), part(2 + statement.bits / 8 % 6), part(0), nullptr, statement.bits, statement.count};
  }

  static void add(const std::vector<Statement>& body, Graph& graph, Probes& probes, Span<std::uint8_t> arena) {
    for (const Statement& statement : body) {
      const auto add_inner = [&] { add(statement.body, graph, probes, arena); };
      switch (statement.kind) {
        case Kind::mix: graph.add(probes.mix(statement.scope), mix_of(statement, arena)); break;
        case Kind::flag: graph.add(probes.flag, {flag_of(statement, arena), statement.bits}); break;
        case Kind::loop: graph.repeat({flag_of(statement, arena), statement.count}, add_inner); break;
        case Kind::condition: graph.when(flag_of(statement, arena), add_inner); break;
      }
    }
  }

  static void run(const std::vector<Statement>& body, Span<std::uint8_t> arena, std::uint32_t iteration) {
    for (const Statement& statement : body) {
      const Span<std::uint32_t> flag = flag_of(statement, arena);
      const auto is_set = [&] { return !flag.empty() && *flag.data() != 0; };
      if (statement.kind == Kind::mix && (statement.count > 0 || statement.scope == Scope::grid)) {
        const MixArguments arguments = mix_of(statement, arena);
        mix(arguments, arguments.streamed.data(), {0, 1, iteration}, 0, 1);
      }
      if (statement.kind == Kind::flag) set_flag({flag, statement.bits}, {0, 1, iteration});
      if (statement.kind == Kind::condition && is_set()) run(statement.body, arena, iteration);
      for (std::uint32_t i = 0; statement.kind == Kind::loop && i < statement.count && (i == 0 || !is_set()); ++i) {
        run(statement.body, arena, i);
      }
    }
  }

  std::mt19937 random_;
  std::uint32_t sms_;
  std::vector<Statement> body_;
};

void expect_random_programs_agree(Probes& probes, std::uint32_t first_seed, std::uint32_t count) {
  std::vector<std::uint8_t> expected(RandomProgram::kBytes + RandomProgram::kFlags * sizeof(std::uint32_t));
  std::iota(expected.begin(), expected.begin() + RandomProgram::kBytes, 1);
  const auto arena = probes.runtime.upload(expected);
  const auto runs = probes.words(1);
  for (std::uint32_t seed = first_seed; seed < first_seed + count; ++seed) {
    const RandomProgram source(seed, probes.runtime.device().sms * probes.runtime.kernel_report().blocks_per_sm);
    Graph graph;
    source.add_to(graph, probes, arena);
    const Program program = probes.runtime.compile(graph);
    // A single task between them passes the SMs by.
    probes.runtime.submit(program, {.runs = 2});
    probes.runtime.submit(probes.append({runs}));
    probes.runtime.submit(program, {.until = runs, .runs = 5});
    for (const std::uint32_t iteration : {0, 1, 0}) source.run({expected.data(), expected.size()}, iteration);
    ASSERT_EQ(probes.runtime.download(arena), expected) << "seed " << seed;
  }
}

EVERKERNEL_SUITE(Branches);

TEST_P(Branches, RandomGraphsEqualTheirPlainLoopsAndConditions) {
  for (const int sms : {1, 4, 0}) {
    Probes probes(make_runtime(sms));
    expect_random_programs_agree(probes, 100 * sms, 25);
  }
}

TEST_P(Branches, TheyHoldWithSeveralBlocksOnAnSm) {
  Probes probes = crowded_probes(options());
  expect_random_programs_agree(probes, 2000, 25);
}

TEST_P(Branches, TheyHoldAcrossTheWrapOfAllNumbers) {
  Runtime runtime = make_runtime();
  detail::Private::engine(runtime) = detail::Engine::make(options(), 0xFFFFFFFF - 20);
  Probes probes(runtime);
  expect_random_programs_agree(probes, 1000, 8);
}

TEST_P(Branches, ALoopRunsBetweenOtherTasksInOneCommandUntilATaskEndsIt) {
  Probes probes(make_runtime());
  const auto log = probes.words(8);
  const auto done = probes.words(1);
  Graph graph;
  graph.add(probes.append, {log, 10});
  std::optional<TaskId> inside;
  graph.repeat({.until = done}, [&] { inside = graph.add(probes.append, {log, 20, done, 4}); });
  graph.add(probes.append, {log, 30});
  const Program program = probes.runtime.compile(graph);
  probes.runtime.submit(program);
  EXPECT_THAT(probes.runtime.download(log), ElementsAre(5, 10, 20, 20, 20, 30, 0, 0));
  EXPECT_EQ(probes.runtime.statistics().commands, 1U);

  const auto other = probes.words(4);
  probes.runtime.submit(program, std::array{Change(*inside, AppendArguments{other, 21, done, 2})}, {});
  EXPECT_THAT(probes.runtime.download(other), ElementsAre(2, 21, 21, 0));
}

// On the GPU such a loop goes round within its task.
TEST_P(Branches, ALoopOfOneBlockTaskHasTheIterationsOfAnyOther) {
  for (const bool is_crowded : {false, true}) {
    Probes probes = is_crowded ? crowded_probes(options()) : Probes(make_runtime());
    const std::uint32_t blocks = probes.runtime.device().sms * probes.runtime.kernel_report().blocks_per_sm;
    std::vector<std::uint8_t> expected(4096);
    const auto bytes = probes.runtime.upload(expected);
    const auto log = probes.words(1);
    const auto never = probes.words(1);
    const auto done = probes.words(1);
    const auto mixing = [](Span<std::uint8_t> all, std::uint32_t tiles) {
      return MixArguments{.read = all.slice(0, 64), .bytes = all.slice(64), .salt = tiles, .tiles = tiles};
    };
    for (const std::uint32_t tiles : {1U, blocks, 2 * blocks + 1}) {
      for (const std::uint32_t runs : {1, 2, 3, 4, 5, 70}) {
        Graph graph;
        graph.repeat({never, 2}, [&] {
          graph.repeat({never, runs}, [&] { graph.add(probes.mix(Scope::block), mixing(bytes, tiles)); });
          graph.repeat({.until = done}, [&] { graph.add(probes.flag, {done, 1U << runs % 32}); });
        });
        graph.add(probes.append, {log, 0, done, 1});
        // The word is set when this loop begins, and its task clears it.
        const std::uint32_t total = probes.first(log) + 1 + runs;
        graph.repeat({.until = done}, [&] { graph.add(probes.append, {log, 0, done, total}); });
        probes.runtime.submit(probes.runtime.compile(graph));

        const MixArguments arguments = mixing({expected.data(), expected.size()}, tiles);
        for (std::uint32_t i = 0; i < 2 * runs; ++i) mix(arguments, nullptr, {0, 1, i % runs}, 0, 1);
        ASSERT_EQ(probes.runtime.download(bytes), expected) << tiles << " tiles, " << runs << " runs";
        ASSERT_EQ(probes.first(log), total);
      }
    }
  }
}

TEST_P(Branches, ALateTileInSuchALoopTimesOutAndTheRuntimeGoesOn) {
  RuntimeOptions impatient = options();
  impatient.deadline = std::chrono::milliseconds(on_gpu() ? 100 : 400);
  Probes probes((Runtime(impatient)));
  Latch latch(probes);
  const auto met = probes.words(1);
  const auto never = probes.words(1);
  Graph graph;
  graph.repeat({never, 6}, [&] { graph.add(latch.task(met)); });
  const Program program = probes.runtime.compile(graph);
  EXPECT_THAT([&] { probes.runtime.submit(program).wait(); }, refuses<Timeout>("task 0 (Meet) is still running."));
  latch.open();
  const std::uint32_t before = probes.first(met);
  probes.runtime.submit(program).wait();
  EXPECT_EQ(probes.first(met), before + 6);
}

TEST_P(Branches, TheHostEndsALoopAndSoDoesTheRuntimesEnd) {
  Probes probes(make_runtime());
  const auto log = probes.words(1);
  const auto done = probes.runtime.allocate<std::uint32_t>(1, Memory::host);
  Graph graph;
  graph.repeat({.until = done}, [&] { graph.add(probes.append, {log}); });
  const Program program = probes.runtime.compile(graph);
  const Ticket ticket = probes.runtime.submit(program);
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  EXPECT_FALSE(ticket.ready());
  std::atomic_ref(*done.data()).store(1);
  ticket.wait();

  std::atomic_ref(*done.data()).store(0);
  const Ticket endless = probes.runtime.submit(program);
  detail::Private::engine(probes.runtime)->close();
  EXPECT_TRUE(endless.ready());
}

TEST_P(Branches, AFailureInsideALoopNamesItsTaskAndTheProgramRunsAgain) {
  Probes probes(make_runtime());
  const auto data = probes.runtime.allocate<std::uint8_t>(64);
  const auto log = probes.words(1);
  const auto fails = probes.words(1);
  const auto counts = probes.words(8);
  Graph graph;
  std::optional<TaskId> flag;
  graph.repeat({.runs = 3}, [&] {
    graph.add(probes.append, {log});
    graph.add(probes.visit, {counts, 500});
    flag = graph.add(probes.flag, {fails, 0});
    graph.when(fails, [&] { graph.add(probes.misbehave, {.data = data, .commits = 1, .acquires = 1, .bytes = 8}); });
  });
  const Program program = probes.runtime.compile(graph);
  const Ticket ticket = probes.runtime.submit(program, std::array{Change(*flag, FlagArguments{fails, 0b10})}, {});
  EXPECT_THAT([&] { ticket.wait(); }, refuses<DeviceError>("task 3 (Misbehave)"));
  probes.runtime.submit(program).wait();
  EXPECT_EQ(probes.first(log), 2U + 3U);
  EXPECT_THAT(probes.runtime.download(counts), ::testing::Each(5 * 500));
}

TEST_P(Branches, AGraphOfTheLibrarysOwnTasksGetsAKernelThatFollowsThem) {
  Runtime runtime = on_gpu() ? make_runtime() : compiling_runtime();
  const auto words = runtime.upload(std::vector<std::uint32_t>{0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2});
  const auto clear = [&](std::size_t first) { return detail::clear(words.slice(first, 4)); };
  runtime.prepare(std::array{clear(0)});
  Graph graph;
  graph.when(words.slice(0, 1), [&] { graph.add(clear(4)); });
  graph.when(words.slice(4, 1), [&] { graph.add(clear(8)); });
  runtime.submit(runtime.compile(graph));
  EXPECT_THAT(runtime.download(words), ElementsAre(0, 0, 0, 0, 1, 1, 1, 1, 0, 0, 0, 0));
  runtime.compile(graph);
  EXPECT_EQ(runtime.statistics().kernel_builds, 2U);
  EXPECT_EQ(runtime.kernel_report().spill_bytes, 0);
}

TEST(BranchLimits, BadLoopsAndConditionsAreRefusedAndLeaveTheGraphWhole) {
  Probes probes(Runtime({.device = Device::cpu, .sms = 2}));
  const auto log = probes.words(2);
  Graph graph;
  const auto body = [&] { graph.add(probes.append, {log.slice(0, 1)}); };
  const auto odd = log.as<std::uint8_t>().slice(1, 4).as<std::uint32_t>();
  EXPECT_THAT([&] { graph.repeat({}, body); }, refuses<InvalidArgument>("`until`, `runs` or both"));
  EXPECT_THAT([&] { graph.repeat({.runs = 0}, body); }, refuses<InvalidArgument>("`runs` must be from 1"));
  EXPECT_THAT([&] { graph.repeat({.until = odd}, body); }, refuses<InvalidArgument>("aligned to 4 bytes"));
  EXPECT_THAT([&] { graph.when({}, body); }, refuses<InvalidArgument>("needs a word"));

  const std::function<void()> nest = [&] {
    body();
    graph.repeat({.runs = 2}, nest);
  };
  EXPECT_THAT(nest, refuses<InvalidArgument>("at most 4 deep"));
  for (std::size_t i = 4; i < Graph::kMaxLoopsAndConditions; ++i) graph.when(log.slice(1), body);
  EXPECT_THAT([&] { graph.when(log, body); }, refuses<InvalidArgument>("at most 256 loops and conditions"));
  probes.runtime.submit(probes.runtime.compile(graph));
  EXPECT_EQ(probes.first(log), 1U + 2 + 4 + 8 + 16);
}

}  // namespace
}  // namespace everkernel::test
