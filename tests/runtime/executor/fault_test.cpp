// A task that reaches outside valid memory on the GPU. CUDA is then lost, so each case has a process of its own.
#include "tests/runtime/executor/child.hpp"
#include "tests/runtime/executor/probes.hpp"

namespace everkernel::test {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

const Span<std::uint32_t> nowhere(reinterpret_cast<std::uint32_t*>(256), 1000);

/// The Ticket names the fault, every later call that needs the GPU throws, and the destructors return.
void expect_fault(const std::function<Ticket(Probes&, Span<std::uint32_t>)>& submit,
                  const ::testing::Matcher<std::string>& message, bool is_crowded = false) {
  if (!has_gpu()) GTEST_SKIP() << "There is no GPU.";
  in_a_new_process([&] {
    Probes probes = is_crowded ? crowded_probes({.device = Device::gpu}) : Probes(Runtime({.device = Device::gpu}));
    const auto words = probes.words(1000);
    const Ticket before = probes.runtime.submit(probes.append({words}));
    before.wait();
    const Ticket faulty = submit(probes, words);
    const auto names_it = ::testing::ThrowsMessage<DeviceError>(AllOf(message, HasSubstr("only a new process")));
    EXPECT_THAT([&] { faulty.wait(); }, names_it);
    EXPECT_THAT([&] { probes.runtime.submit(probes.append({words})); }, names_it);
    EXPECT_THAT([&] { probes.runtime.download(words); }, names_it);
    EXPECT_THAT([&] { probes.runtime.park(); }, names_it);
    EXPECT_THROW(probes.words(1), DeviceError);
    EXPECT_TRUE(before.ready());
  });
}

TEST(GpuFault, NamesATaskThatWasSubmittedAlone) {
  expect_fault(
      [](Probes& probes, auto) {
        return probes.runtime.submit(probes.visit({nowhere, 7}));
      },
      HasSubstr("in a command with task 0 (Visit)."));
}

TEST(GpuFault, NamesTheOneAmongSeveralOfTheUsersTasks) {
  const auto submit = [](Probes& probes, Span<std::uint32_t> words) {
    Graph graph;
    const TaskId first = graph.add(probes.mix(Scope::grid), {});
    const TaskId second = graph.add(probes.visit, {words, 200}).after(first);
    const TaskId faulty = graph.add(probes.append, {nowhere}).after(second);
    graph.add(probes.mix(Scope::streaming), {.tiles = 3}).after(faulty);
    return probes.runtime.submit(probes.runtime.compile(graph));
  };
  expect_fault(submit,
               AllOf(HasSubstr("during task 2 (Append) on SM"), Not(HasSubstr("Mix")), Not(HasSubstr("Visit"))));
}

TEST(GpuFault, NamesOneInAChainOfBlockTasks) {
  const auto submit = [](Probes& probes, Span<std::uint32_t> words) {
    Graph graph;
    TaskId last = graph.add(probes.visit, {words, 200});
    for (int task = 1; task < 6; ++task) {
      last = graph.add(task == 3 ? probes.append({nowhere}) : probes.visit({words, 1000})).after(last);
    }
    return probes.runtime.submit(probes.runtime.compile(graph));
  };
  expect_fault(submit, AllOf(HasSubstr("during task 3 (Append) on SM"), Not(HasSubstr("Visit"))), true);
}

TEST(GpuFault, NamesATaskThatOnlyWritesThere) {
  const auto submit = [](Probes& probes, Span<std::uint32_t> words) {
    Graph graph;
    const TaskId first = graph.add(probes.append, {words});
    const TaskId faulty = graph.add(probes.unpack_medium, {nowhere}).after(first);
    graph.add(probes.visit, {words, 200}).after(faulty);
    return probes.runtime.submit(probes.runtime.compile(graph));
  };
  expect_fault(submit, AllOf(HasSubstr("during task 1 (Unpack) on SM"), Not(HasSubstr("Visit"))));
}

TEST(GpuFault, NamesATaskWhoseLoadReadsThere) {
  const auto submit = [](Probes& probes, Span<std::uint32_t> words) {
    Graph graph;
    graph.add(probes.append, {words});
    graph.add(probes.misbehave, {.data = nowhere.as<std::uint8_t>(), .commits = 1, .acquires = 1, .bytes = 16});
    return probes.runtime.submit(probes.runtime.compile(graph));
  };
  expect_fault(submit, HasSubstr("task 1 (Misbehave)"));
}

}  // namespace
}  // namespace everkernel::test
