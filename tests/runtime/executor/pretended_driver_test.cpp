// The GPU executor on set-ups that the test machines lack, against a pretended CUDA driver.
#include <array>
#include <cstring>
#include <map>
#include <memory>
#include <new>
#include <string>

#include "device/protocol/atomics.hpp"
#include "runtime/cuda/driver.hpp"
#include "runtime/executor/engine.hpp"
#include "tests/jit/folder.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

/// An sm_80 GPU whose memory is the host's, and whose commands end at once.
namespace pretended {

bool has_concurrent_access = false;
int pointer_queries = 0;
std::array<std::uint32_t, 4> managed_memory;

CUresult count_devices(int* count) {
  *count = 1;
  return CUDA_SUCCESS;
}

CUresult get_version(int* version) {
  *version = 99000;
  return CUDA_SUCCESS;
}

CUresult get_name(char* name, int length, CUdevice /*device*/) {
  std::strncpy(name, "Card", length);
  return CUDA_SUCCESS;
}

CUresult get_attribute(int* value, CUdevice_attribute which, CUdevice /*device*/) {
  std::map<CUdevice_attribute, int> values{{CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 2},
                                           {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 8},
                                           {CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH, 1},
                                           {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 163 * 1024},
                                           {CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS, has_concurrent_access}};
  *value = values[which];
  return CUDA_SUCCESS;
}

CUresult get_pointer_attribute(void* value, CUpointer_attribute which, CUdeviceptr address) {
  ++pointer_queries;
  const bool is_managed = address - reinterpret_cast<CUdeviceptr>(&managed_memory) < sizeof(managed_memory);
  if (which != CU_POINTER_ATTRIBUTE_IS_MANAGED || !is_managed) return CUDA_ERROR_INVALID_VALUE;
  *static_cast<unsigned*>(value) = 1;
  return CUDA_SUCCESS;
}

// Each of these stands for functions of several types, on purpose.
#ifdef __clang__
#pragma clang attribute push(__attribute__((no_sanitize("function"))), apply_to = function)
#endif

CUresult allocate(void** address, std::size_t bytes) {
  *address = ::operator new (bytes, std::align_val_t{256});
  return CUDA_SUCCESS;
}

CUresult release(void* address) {
  ::operator delete (address, std::align_val_t{256});
  return CUDA_SUCCESS;
}

/// Stands for all other functions, whatever their arguments.
CUresult do_nothing() { return CUDA_SUCCESS; }

#ifdef __clang__
#pragma clang attribute pop
#endif

CUresult launch(CUfunction /*function*/, unsigned /*x*/, unsigned /*y*/, unsigned /*z*/, unsigned /*block_x*/,
                unsigned /*block_y*/, unsigned /*block_z*/, unsigned /*shared*/, CUstream /*stream*/,
                void** parameters) {
  const auto& launched = *static_cast<const detail::Launch*>(parameters[0]);
  detail::store_release(launched.host->leaving, launched.number);
  detail::store_release(launched.host->completed, detail::load_acquire(launched.host->tail));
  return CUDA_SUCCESS;
}

void* find_function(const char* name) {
  const auto erased = [](auto* function) { return reinterpret_cast<void*>(function); };
  const std::map<std::string, void*> functions{
      {EVERKERNEL_SYMBOL(cuDeviceGetCount), erased(count_devices)},
      {EVERKERNEL_SYMBOL(cuDriverGetVersion), erased(get_version)},
      {EVERKERNEL_SYMBOL(cuDeviceGetName), erased(get_name)},
      {EVERKERNEL_SYMBOL(cuDeviceGetAttribute), erased(get_attribute)},
      {EVERKERNEL_SYMBOL(cuPointerGetAttribute), erased(get_pointer_attribute)},
      {EVERKERNEL_SYMBOL(cuMemAlloc), erased(allocate)},
      {EVERKERNEL_SYMBOL(cuMemHostAlloc), erased(allocate)},
      {EVERKERNEL_SYMBOL(cuMemFree), erased(release)},
      {EVERKERNEL_SYMBOL(cuMemFreeHost), erased(release)},
      {EVERKERNEL_SYMBOL(cuLaunchCooperativeKernel), erased(launch)}};
  return functions.contains(name) ? functions.at(name) : erased(do_nothing);
}

Runtime make_runtime(bool concurrent_access) {
  has_concurrent_access = concurrent_access;
  const ScopedVariable architecture("EVERKERNEL_LIMIT_ARCHITECTURE", "");
  Runtime runtime({.device = Device::cpu, .sms = 1});
  detail::Private::engine(runtime) =
      detail::Engine::make({}, 0, detail::make_gpu_executor(std::make_unique<detail::Driver>(find_function), {}));
  return runtime;
}

}  // namespace pretended

TEST(BlockingLaunches, AreRefusedByName) {
  const auto make_with = [](const char* value) {
    const ScopedVariable variable("CUDA_LAUNCH_BLOCKING", value);
    pretended::make_runtime(true);
  };
  EXPECT_THAT([&] { make_with("1"); }, refuses<DeviceError>("CUDA_LAUNCH_BLOCKING is 1"));
  EXPECT_NO_THROW(make_with("0"));
  EXPECT_NO_THROW(make_with(""));
}

struct TouchArguments {
  In<std::uint32_t> in;
  Out<std::uint32_t> out;
};

TaskType<TouchArguments> touch_type() {
  return TaskType<TouchArguments>({.name = "Touch", .source = R"(struct Touch {
    struct Arguments { everkernel::In<std::uint32_t> in; everkernel::Out<std::uint32_t> out; };
    static __device__ void run(const Arguments&, everkernel::Tile) {}
  };)"});
}

class ManagedMemory : public ::testing::Test {
 protected:
  const TaskType<TouchArguments> type_ = touch_type();
  const Span<std::uint32_t> managed_{pretended::managed_memory.data() + 1, 1};
};

TEST_F(ManagedMemory, IsRefusedByNameWithoutConcurrentAccess) {
  Runtime runtime = pretended::make_runtime(false);
  const auto own = runtime.allocate<std::uint32_t>(1);
  Graph graph;
  const TaskId id = graph.add(type_, {.out = own});
  const Program program = runtime.compile(graph);
  const Task task = type_({.in = own, .out = managed_});
  graph.add(task);

  const auto refused = refuses<InvalidArgument>("A task of type Touch uses managed memory, which Card cannot share");
  EXPECT_THAT([&] { runtime.compile(graph); }, refused);
  EXPECT_THAT([&] { runtime.submit(task); }, refused);
  EXPECT_THAT([&] { runtime.submit(program, std::array{Change(id, task)}, {}); }, refused);
  EXPECT_THAT([&] { runtime.submit(program, {.until = managed_}); },
              refuses<InvalidArgument>("SubmitOptions::until uses managed memory"));
  EXPECT_EQ(runtime.statistics().commands, 0);
}

TEST_F(ManagedMemory, OtherMemoryServesThereAndTheRuntimesOwnCostsNoQuery) {
  Runtime runtime = pretended::make_runtime(false);
  const auto device = runtime.allocate<std::uint32_t>(4);
  const auto pinned = runtime.allocate<std::uint32_t>(4, Memory::host);
  const Task task = type_({.in = Span<std::uint32_t>(pinned).slice(3, 1), .out = device});
  runtime.prepare({&task, 1});
  pretended::pointer_queries = 0;
  runtime.submit(task).wait();
  EXPECT_EQ(pretended::pointer_queries, 0);

  std::uint32_t foreign = 0;
  runtime.submit(type_({.out = Span<std::uint32_t>(&foreign, 1)})).wait();
  EXPECT_EQ(pretended::pointer_queries, 1);
}

TEST_F(ManagedMemory, IsTakenWithConcurrentAccess) {
  Runtime runtime = pretended::make_runtime(true);
  Graph graph;
  graph.add(type_, {.out = managed_});
  runtime.submit(runtime.compile(graph), {.until = managed_}).wait();
  EXPECT_EQ(runtime.statistics().commands, 1);
}

}  // namespace
}  // namespace everkernel::test
