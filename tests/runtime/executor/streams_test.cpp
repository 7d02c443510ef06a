// Commands before and after the work in a caller's CUDA stream.
#include <array>
#include <atomic>
#include <thread>

#include "runtime/cuda/context.hpp"
#include "tests/runtime/executor/probes.hpp"

namespace everkernel::test {
namespace {

using namespace std::chrono_literals;
using ::testing::ElementsAre;

class Streams : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!has_gpu()) GTEST_SKIP() << "There is no GPU.";
    context.emplace(detail::Driver::find(), 0);
    current.emplace(*context);
    stream = context->make_stream();
    probes.emplace(Runtime({.device = Device::gpu, .idle_time = 60s, .deadline = 2s}));
  }

  static CUdeviceptr address(const Span<std::uint32_t>& span) { return reinterpret_cast<CUdeviceptr>(span.data()); }

  std::optional<detail::Context> context;
  std::optional<detail::Context::Current> current;
  detail::Context::Owned<CUstream> stream;
  std::optional<Probes> probes;
};

TEST_F(Streams, ACommandWaitsForAStreamWhileEarlierOnesDoNot) {
  Runtime& runtime = probes->runtime;
  const auto log = probes->words(6);
  const auto three = runtime.upload(std::array{3U});
  const auto go = runtime.allocate<std::uint32_t>(1, Memory::host);
  const auto& driver = context->driver();
  EVERKERNEL_CUDA(driver, cuStreamWaitValue32, stream.get(), address(go), 1, CU_STREAM_WAIT_VALUE_EQ);
  EVERKERNEL_CUDA(driver, cuMemcpyAsync, address(log), address(three), three.bytes(), stream.get());

  const Ticket earlier = runtime.submit(probes->append({log, 10}));
  const Ticket waiting = runtime.submit(probes->append({log, 20}), {.after = stream.get()});
  const Ticket later = runtime.submit(probes->append({log, 30}));
  earlier.wait();
  std::this_thread::sleep_for(20ms);
  EXPECT_FALSE(waiting.ready());
  std::atomic_ref(*go.data()).store(1);
  later.wait();
  EXPECT_THAT(runtime.download(log), ElementsAre(5, 10, 0, 0, 20, 30));
}

TEST_F(Streams, AStreamWaitsForTheSubmittedCommands) {
  Runtime& runtime = probes->runtime;
  const auto met = probes->words(1);
  const auto seen = runtime.allocate<std::uint32_t>(1, Memory::host);
  Latch latch(*probes);
  runtime.submit(latch.task(met));
  runtime.run_before(stream.get());
  const auto& driver = context->driver();
  EVERKERNEL_CUDA(driver, cuMemcpyAsync, address(seen), address(met), met.bytes(), stream.get());

  latch.await_entry();
  EXPECT_EQ(EVERKERNEL_TRY_CUDA(driver, cuStreamQuery, stream.get()), CUDA_ERROR_NOT_READY);
  latch.open();
  EVERKERNEL_CUDA(driver, cuStreamSynchronize, stream.get());
  EXPECT_EQ(*seen.data(), 1U);
}

TEST(CpuStreams, AreRefusedAndQueueNothing) {
  Runtime runtime({.device = Device::cpu, .sms = 1});
  const Program program = runtime.compile(Graph());
  EXPECT_THAT([&] { runtime.submit(program, {.after = Stream{}}); }, refuses<InvalidArgument>("no CUDA streams"));
  EXPECT_THAT([&] { runtime.run_before({}); }, refuses<InvalidArgument>("no CUDA streams"));
  EXPECT_EQ(runtime.statistics().commands, 0U);
}

}  // namespace
}  // namespace everkernel::test
