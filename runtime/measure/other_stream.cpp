#include "runtime/measure/other_stream.hpp"

#include <everkernel/error.hpp>

#include "runtime/cuda/context.hpp"

namespace everkernel::detail {
namespace {

constexpr std::uint32_t kBlocks = 16;
constexpr std::uint32_t kThreads = 256;

// Each thread puts value + its index into its own 128 bytes of shared memory, and thread 0 fetches the last one's.
constexpr const char* kPtx = R"(
.version 7.0
.target sm_80
.address_size 64
.visible .entry pass_along(.param .u64 results, .param .u32 value) {
  .shared .align 4 .b8 places[32768];
  .reg .u32 thread, place, word, block;
  .reg .u64 address;
  .reg .pred first;
  mov.u32 thread, %tid.x;
  mov.u32 place, places;
  mad.lo.u32 place, thread, 128, place;
  ld.param.u32 word, [value];
  add.u32 word, word, thread;
  st.shared.u32 [place], word;
  bar.sync 0;
  setp.eq.u32 first, thread, 0;
  mov.u32 block, %ctaid.x;
  ld.param.u64 address, [results];
  mad.wide.u32 address, block, 4, address;
  @first ld.shared.u32 word, [place + 32640];
  @first st.global.u32 [address], word;
  ret;
})";

std::unique_ptr<Driver> require_driver() {
  if (auto driver = Driver::find()) return driver;
  throw DeviceError("This needs an NVIDIA GPU, and there is none for this process.");
}

}  // namespace

struct OtherStream::State {
  explicit State(int gpu_index) : context(require_driver(), gpu_index) {}

  Context context;
  const Driver& driver = context.driver();
  Context::Owned<CUstream> stream = context.make_stream();
  Context::Owned<CUmodule> module = context.load_module(kPtx);
  CUfunction kernel = nullptr;
  void* results = nullptr;
  std::uint32_t runs = 0;
};

OtherStream::OtherStream(int gpu_index) : state_(std::make_unique<State>(gpu_index)) {
  const Context::Current current(state_->context);
  EVERKERNEL_CUDA(state_->driver, cuModuleGetFunction, &state_->kernel, state_->module.get(), "pass_along");
  EVERKERNEL_CUDA(state_->driver, cuMemHostAlloc, &state_->results, kBlocks * sizeof(std::uint32_t),
                  CU_MEMHOSTALLOC_DEVICEMAP);
  // The driver may put off loading until the first launch, which then waits for every resident kernel.
  run_kernel();
}

OtherStream::~OtherStream() {
  try {
    const Context::Current current(state_->context);
    EVERKERNEL_TRY_CUDA(state_->driver, cuMemFreeHost, state_->results);
  } catch (const Error&) {
    // The context is lost, and the memory with it.
  }
}

void OtherStream::run_kernel() {
  const Context::Current current(state_->context);
  void* parameters[] = {&state_->results, &++state_->runs};
  EVERKERNEL_CUDA(state_->driver, cuLaunchKernel, state_->kernel, kBlocks, 1, 1, kThreads, 1, 1, 0,
                  state_->stream.get(), parameters, nullptr);
  EVERKERNEL_CUDA(state_->driver, cuStreamSynchronize, state_->stream.get());
  for (std::uint32_t block = 0; block < kBlocks; ++block) {
    if (static_cast<const std::uint32_t*>(state_->results)[block] != state_->runs + kThreads - 1) {
      throw DeviceError("The other stream's kernel gave a wrong result.");
    }
  }
}

std::size_t OtherStream::used_bytes() const {
  const Context::Current current(state_->context);
  std::size_t free = 0;
  std::size_t total = 0;
  EVERKERNEL_CUDA(state_->driver, cuMemGetInfo, &free, &total);
  return total - free;
}

}  // namespace everkernel::detail
