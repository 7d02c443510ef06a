// Which tasks wait for which, and where their tiles go. Nothing runs here.
#include <everkernel/hand_off.hpp>

#include <array>

#include "runtime/graph/placement.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

using detail::Dependencies;
using detail::Instruction;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::UnorderedElementsAre;

struct Touch {
  In<char> in;
  Out<char> out;
  Streamed<char> streamed;
  Constant<char> constant;
  Handed<char> handed;
};

class Planning : public ::testing::Test {
 protected:
  Span<char> bytes(std::size_t begin, std::size_t end) { return {memory_.data() + begin, end - begin}; }

  TaskId add(const Touch& touch, std::uint32_t tiles = 1, Scope scope = Scope::streaming) {
    shapes_.push_back({0, tiles});
    return graph_.add(TaskType<Touch>({.name = "Touch", .source = ";", .scope = scope}), touch);
  }

  Dependencies dependencies(bool tasks_poll = true) {
    return Dependencies(detail::Private::state(graph_)->nodes, tasks_poll);
  }
  std::vector<std::vector<Instruction>> place(int sms) { return detail::place(dependencies(), shapes_, sms).lists; }

 private:
  std::array<char, 64> memory_{};
  Graph graph_;
  std::vector<detail::TaskShape> shapes_;
};

TEST_F(Planning, OneSharedByteOrdersTasksUnlessBothRead) {
  add({.out = bytes(0, 8)});
  add({.in = bytes(7, 9)});
  add({.in = bytes(8, 16)});
  add({.out = bytes(8, 9)});
  add({.in = bytes(4, 4), .out = bytes(16, 17)});
  add({.out = bytes(16, 32)});
  const Dependencies graph = dependencies();
  EXPECT_THAT(graph.to_run(1), ElementsAre(0));
  EXPECT_THAT(graph.to_run(2), IsEmpty());
  EXPECT_THAT(graph.to_run(3), UnorderedElementsAre(1, 2));
  EXPECT_THAT(graph.to_run(4), IsEmpty());
  EXPECT_THAT(graph.to_run(5), ElementsAre(4));
}

TEST_F(Planning, ImpliedDependenciesAreDroppedButTheLoaderKeepsItsOwn) {
  add({.out = bytes(0, 8)});
  add({.in = bytes(0, 8), .out = bytes(8, 16)});
  add({.in = bytes(8, 16), .out = bytes(8, 16), .streamed = bytes(0, 8)});
  const Dependencies graph = dependencies();
  EXPECT_THAT(graph.to_run(2), ElementsAre(1));
  EXPECT_THAT(graph.to_load(2), ElementsAre(0));
}

TEST_F(Planning, APolledViewWaitsOnlyForWhoeverClearedIt) {
  add({.out = bytes(0, 16)});
  add({.out = bytes(0, 8)});
  add({.handed = {bytes(0, 8), true}});
  add({.handed = bytes(0, 8)});
  add({.out = bytes(0, 8)});
  const Dependencies graph = dependencies();
  EXPECT_THAT(graph.to_run(2), ElementsAre(0));
  EXPECT_THAT(graph.to_run(3), ElementsAre(1));
  EXPECT_THAT(graph.to_run(4), UnorderedElementsAre(2, 3));
  EXPECT_THAT(dependencies(false).to_run(2), ElementsAre(1));

  const Touch unpolled{.handed = bytes(0, 8)};
  EXPECT_THAT([&] { graph.check({{{2, &unpolled}}}); }, refuses<InvalidArgument>("does not order them"));
}

TEST_F(Planning, APolledViewThatNoTaskClearedWaitsForItsWriter) {
  add({.out = bytes(0, 8)});
  add({.handed = {bytes(0, 8), true}});
  EXPECT_THAT(dependencies().to_run(1), ElementsAre(0));
}

TEST_F(Planning, AChangeMayMoveTheOtherViewsOfTasksThatHandOff) {
  add({.out = bytes(0, 8)});
  add({.in = bytes(8, 16), .out = bytes(0, 8)});
  add({.out = bytes(16, 24), .handed = {bytes(0, 8), true}});
  const Dependencies graph = dependencies();
  const Touch writer{.in = bytes(32, 40), .out = bytes(0, 8)};
  const Touch reader{.out = bytes(40, 48), .handed = {bytes(0, 8), true}};
  EXPECT_NO_THROW(graph.check({{{1, &writer}}}));
  EXPECT_NO_THROW(graph.check({{{2, &reader}}}));

  const Touch racing{.out = bytes(8, 16), .handed = {bytes(0, 8), true}};
  EXPECT_THAT([&] { graph.check({{{2, &racing}}}); }, refuses<InvalidArgument>("does not order them"));
}

TEST_F(Planning, AfterOrdersOnlyALaterTaskOfTheSameGraph) {
  const TaskId first = add({});
  const TaskId second = add({}).after(first);
  EXPECT_THAT(dependencies().to_run(1), ElementsAre(0));
  EXPECT_THAT(dependencies().to_load(1), ElementsAre(0));
  EXPECT_THROW(first.after(second), InvalidArgument);
  EXPECT_THROW(first.after(first), InvalidArgument);
  EXPECT_THROW(second.after(Graph().add(TaskType<Touch>({.name = "Touch", .source = ";"}), {})), InvalidArgument);
}

TEST_F(Planning, WritingWhatATaskDeclaresConstantIsRefused) {
  add({.constant = bytes(0, 8)});
  add({.out = bytes(7, 16)});
  EXPECT_THAT([&] { dependencies(); }, refuses<InvalidArgument>("task 1 (Touch) writes memory that task 0 (Touch)"));
}

TEST_F(Planning, AChangeMayUseOnlyOrdersThatTheProgramHas) {
  add({.out = bytes(0, 8)});
  add({.in = bytes(0, 8), .constant = bytes(32, 40)});
  add({.out = bytes(8, 16)});
  const Dependencies graph = dependencies();
  const auto change = [&](std::uint32_t task, const Touch& touch) {
    return [&graph, task, touch] { graph.check(std::array{detail::ChangedTask{task, &touch}}); };
  };
  EXPECT_NO_THROW(change(1, {.out = bytes(0, 8)})());
  EXPECT_NO_THROW(change(2, {.out = bytes(16, 32)})());
  EXPECT_THAT(change(1, {.in = bytes(0, 9)}), refuses<InvalidArgument>("task 1 (Touch) and task 2 (Touch)"));
  EXPECT_THAT(change(1, {.streamed = bytes(0, 8)}), refuses<InvalidArgument>("task 0 (Touch) and task 1 (Touch)"));
  EXPECT_THAT(change(0, {.out = bytes(32, 33)}), refuses<InvalidArgument>("Constant"));
  EXPECT_THAT(change(1, {.out = bytes(32, 33), .constant = bytes(32, 40)}), refuses<InvalidArgument>("Constant"));

  const Touch both{.out = bytes(48, 56)};
  EXPECT_THROW(graph.check(std::array{detail::ChangedTask{0, &both}, detail::ChangedTask{2, &both}}), InvalidArgument);
}

TEST_F(Planning, AGraphHasALimit) {
  const Task task = TaskType<Touch>({.name = "Touch", .source = ";"})({});
  Graph graph;
  for (std::size_t i = 0; i < Graph::kMaxTasks; ++i) graph.add(task);
  EXPECT_THAT([&] { graph.add(task); }, refuses<InvalidArgument>("at most 16384 tasks"));
}

TEST_F(Planning, IndependentTasksTakeDifferentSmsAndEverySmEndsTheRound) {
  add({.out = bytes(0, 8)}, 2);
  add({.out = bytes(8, 16)}, 2);
  std::vector<std::pair<int, int>> tasks_and_tiles;
  for (const auto& list : place(5)) {
    ASSERT_EQ(list.size(), 1U);
    EXPECT_TRUE(list[0].has(Instruction::kAfterRound) && list[0].has(Instruction::kEndsRound));
    if (list[0].tiles > 0) tasks_and_tiles.emplace_back(list[0].task, list[0].tile);
  }
  EXPECT_THAT(tasks_and_tiles, ElementsAre(std::pair(0, 0), std::pair(0, 1), std::pair(1, 0), std::pair(1, 1)));
}

TEST_F(Planning, AChainOfSingleTilesStaysOnOneSmWithoutCounters) {
  for (int i = 0; i < 4; ++i) add({.out = bytes(0, 8)}, 1, Scope::block);
  const auto lists = place(3);
  ASSERT_EQ(lists[0].size(), 4U);
  for (const Instruction& each : lists[0]) EXPECT_FALSE(each.waits > 0 || each.has(Instruction::kSignals));
}

TEST_F(Planning, WaitsBeyondOneInstructionGoAheadOfIt) {
  for (std::size_t i = 0; i < 20; ++i) add({.out = bytes(i, i + 1)}, 2);
  add({.streamed = bytes(0, 20)}, 2);
  for (const auto& list : place(2)) {
    int waits = 0;
    int load_waits = 0;
    for (const Instruction& each : std::span(list).subspan(20)) {
      waits += each.waits;
      load_waits += each.load_waits;
      EXPECT_EQ(each.tiles > 0, &each == &list.back());
    }
    EXPECT_EQ(waits, 20);
    EXPECT_EQ(load_waits, 20);
  }
}

}  // namespace
}  // namespace everkernel::test
