// The host's side of the protocol, against a device that does what no real one does on request.
#include <thread>

#include "device/protocol/slot.hpp"
#include "runtime/executor/engine.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::detail {
namespace {

using namespace std::chrono_literals;
using test::refuses;

/// A GPU whose launches never start.
class ScriptedGpu final : public Executor {
 public:
  DeviceInfo device{Device::gpu, "scripted", 4, 90, 0};
  Launch last_launch{};
  bool busy = false;
  bool faulted = false;

  [[nodiscard]] const DeviceInfo& info() const override { return device; }
  [[nodiscard]] std::uint64_t driver_calls() const override { return 0; }
  [[nodiscard]] std::optional<Target> target() const override { return std::nullopt; }
  Allocation allocate(std::size_t bytes, Memory where) override { return memory_->allocate(bytes, where); }
  bool has_zeroed() override { return !busy; }
  void free(const Allocation& allocation) noexcept override { memory_->free(allocation); }
  void copy(void* to, const void* from, std::size_t bytes) override { memory_->copy(to, from, bytes); }
  void copy_live(std::uint64_t* to, const std::uint64_t* from, std::size_t words) override {
    memory_->copy_live(to, from, words);
  }
  void load(std::span<const Variant> /*variants*/, const Kernel* /*kernel*/) override {}
  void launch(const Launch& launch) override { idle(), last_launch = launch, busy = true; }
  bool idle() override { return faulted ? throw DeviceError("Illegal address.") : !busy; }
  void run_after(Stream /*stream*/) override {}
  void run_before(Stream /*stream*/) override {}

 private:
  std::unique_ptr<Executor> memory_ = make_cpu_executor({.sms = 1});
};

struct Scene {
  explicit Scene(const RuntimeOptions& options = {}, bool display_watchdog = false) {
    gpu.device.display_watchdog = display_watchdog;
    queue.emplace(gpu, mutex, options, 0, TraceMemory{}, ViewNamer());
  }

  std::uint64_t submit(std::initializer_list<const char*> types, const std::optional<Stream>& after = {}) {
    const auto names = std::make_shared<TaskNames>();
    for (const char* type : types) names->add({.definition = {.name = type}});
    queue->reserve();
    return queue->submit({}, names, after);
  }

  void wait(std::uint64_t command) {
    queue->wait(command);
    queue->throw_if_failed(command);
  }

  ScriptedGpu gpu;
  std::recursive_mutex mutex;
  std::optional<Queue> queue;
};

TEST(DisplayWatchdog, ShortensTheLongestStayUnlessTheCallerHasChosenOne) {
  const auto longest_stay = [](const RuntimeOptions& options, bool watchdog) {
    Scene scene(options, watchdog);
    scene.submit({});
    return std::chrono::nanoseconds(scene.gpu.last_launch.longest_stay_ns);
  };
  EXPECT_EQ(longest_stay({}, false), 1s);
  EXPECT_EQ(longest_stay({}, true), 50ms);
  EXPECT_EQ(longest_stay({.longest_stay = 300ms}, true), 300ms);
}

TEST(ABusyGpu, TimesACommandOutUnlessItWaitsForTheCallersStream) {
  Scene patient({.deadline = 1ms});
  const std::uint64_t after_stream = patient.submit({"Cull"}, Stream{});
  Scene scene({.deadline = 1ms});
  const std::uint64_t command = scene.submit({"Cull"});
  for (int more_looks = 200; more_looks > 0; more_looks -= scene.queue->has_ended(command) ? 1 : 0) {
    ASSERT_FALSE(patient.queue->has_ended(after_stream));
    std::this_thread::sleep_for(1ms);
  }
  EXPECT_THAT([&] { scene.wait(command); }, refuses<Timeout>("could not start for 3 s"));
  // So that the launch, when its turn comes, runs nothing.
  EXPECT_TRUE(is_aborted(scene.gpu.last_launch));

  scene.gpu.busy = false;
  scene.submit({"Cull"});
  EXPECT_FALSE(is_aborted(scene.gpu.last_launch));
  EXPECT_EQ(scene.gpu.last_launch.host->park, scene.gpu.last_launch.number - 1);
}

TEST(ABusyGpu, TimesOutAnAllocationThatNeedsAnSmWhichATaskHoldsForGood) {
  auto scripted = std::make_unique<ScriptedGpu>();
  ScriptedGpu& gpu = *scripted;
  const auto engine = Engine::make({.deadline = 1ms}, 0, std::move(scripted));
  const Task task = TaskType<int>({.name = "Cull", .source = ";"})(0);
  engine->prepare({&task, 1});
  const Ticket ticket = engine->submit(task, {});
  Health& health = gpu.last_launch.device->control.health;
  health.resident = 1;
  health.compute[0] = Status{1, 0, 0, Stall::running}.word();

  EXPECT_THAT([&] { engine->allocate(4, Memory::device); }, refuses<Timeout>("task 0 (Cull) is still running"));
  EXPECT_THROW(ticket.wait(), Timeout);
  EXPECT_NE(engine->allocate(4, Memory::host), nullptr);
  gpu.busy = false;
  EXPECT_NE(engine->allocate(4, Memory::device), nullptr);
}

TEST(ABusyGpu, KeepsLaterCommandsOutOfTheLaunchThatAStreamWaitsFor) {
  Scene scene;
  scene.submit({"Cull"});
  const Launch awaited = scene.gpu.last_launch;
  scene.queue->run_before({});
  for (int later = 0; later < 2; ++later) {
    const auto number = static_cast<std::uint32_t>(scene.submit({"Shade"}));
    Command command{};
    ASSERT_EQ(read_head<kSystem>(awaited.host->slots[number].head, number, command), Found::whole);
    EXPECT_EQ(command.launch, awaited.number + 1);
    EXPECT_EQ(scene.gpu.last_launch.number, awaited.number + 1);
  }
}

TEST(ALostGpu, NamesEachOfTheUsersTypesOnceAndKeepsSayingSo) {
  Scene scene;
  const std::uint64_t command = scene.submit({"everkernel::detail::Sort", "Cull", "Cull", "Shade"});
  EXPECT_FALSE(scene.queue->lasting_failure());
  scene.gpu.faulted = true;
  const auto names_them = refuses<DeviceError>("in a command with task 1 (Cull), task 3 (Shade). Illegal address.");
  EXPECT_THAT([&] { scene.wait(command); }, names_them);
  ASSERT_TRUE(scene.queue->lasting_failure());
  EXPECT_THAT([&] { std::rethrow_exception(scene.queue->lasting_failure()); }, names_them);
  EXPECT_THAT([&] { scene.submit({}); }, names_them);
}

TEST(ALostGpu, NamesTheTaskThatAnSmAnnouncedThoughALaunchFindsTheFault) {
  Scene scene;
  const auto command = static_cast<std::uint32_t>(scene.submit({"Cull", "Shade"}));
  HostQueue& host = *scene.gpu.last_launch.host;
  host.inside[0] = Status{command, 0, 0, Stall::none}.word();
  host.inside[1] = Status{command - 1, 0, 0, Stall::running}.word();
  host.inside[2] = Status{command, 1, 0, Stall::running}.word();
  host.leaving = scene.gpu.last_launch.number;
  scene.gpu.faulted = true;
  EXPECT_THAT([&] { scene.wait(scene.submit({"Other"})); }, refuses<DeviceError>("during task 1 (Shade) on SM 2. "));
}

}  // namespace
}  // namespace everkernel::detail
