// <everkernel/c/runtime.h>
#include "runtime/bindings/c/boundary.hpp"

struct EverkernelBuffer : everkernel::detail::Handle<everkernel::Buffer<void>> {
  static constexpr const char* kKind = "EverkernelBuffer";
};

namespace everkernel::detail {
namespace {

RuntimeOptions runtime_options(const EverkernelRuntimeOptions& from) {
  const auto time = [](std::int64_t us) {
    return us == 0 ? std::nullopt : std::optional(std::chrono::microseconds(us));
  };
  RuntimeOptions options{.device = choice(from.device, Device::cpu, "device"),
                         .gpu_index = from.gpu_index,
                         .sms = from.sms,
                         .idle_time = time(from.idle_time_us),
                         .longest_stay = time(from.longest_stay_us),
                         .deadline = time(from.deadline_us),
                         .nvrtc_home = from.nvrtc_home != nullptr ? from.nvrtc_home : "",
                         .check_architecture = from.check_architecture,
                         .check_indices = from.check_indices != 0};
  for (const char* folder : array_of(from.cuda_wheels, from.cuda_wheel_count, "cuda_wheels")) {
    options.cuda_wheels.emplace_back(&required(folder, "a folder of cuda_wheels"));
  }
  if (from.on_warning != nullptr) {
    options.on_warning = [from](const std::string& text) { from.on_warning(from.user, text.c_str()); };
  }
  if (from.on_compile != nullptr) {
    options.on_compile = [from](const std::string& text) { from.on_compile(from.user, text.c_str()); };
  }
  if (from.interrupt != nullptr) options.interrupt = [from] { return from.interrupt(from.user) != 0; };
  return options;
}

}  // namespace

extern "C" {

EverkernelStatus everkernel_runtime_create(const EverkernelRuntimeOptions* options, EverkernelRuntime** runtime,
                                           EverkernelError** error) {
  return guarded(error, [&] {
    auto& result = required(runtime, "runtime");
    result = make_handle<EverkernelRuntime>(Runtime(runtime_options(read_sized(options, "options"))));
  });
}

EverkernelStatus everkernel_runtime_device(EverkernelRuntime* runtime, EverkernelDeviceInfo* info,
                                           EverkernelError** error) {
  return guarded(error, [&] {
    const DeviceInfo& device = object_of(runtime).device();
    write_sized(info,
                {.name = device.name.c_str(),
                 .memory_bytes = device.memory_bytes,
                 .kind = static_cast<std::int32_t>(device.kind),
                 .sms = device.sms,
                 .architecture = device.architecture},
                "info");
  });
}

EverkernelStatus everkernel_runtime_park(EverkernelRuntime* runtime, EverkernelError** error) {
  return guarded(error, [&] { object_of(runtime).park(); });
}

EverkernelStatus everkernel_runtime_run_before(EverkernelRuntime* runtime, void* stream, EverkernelError** error) {
  return guarded(error, [&] { object_of(runtime).run_before(static_cast<Stream>(stream)); });
}

EverkernelStatus everkernel_runtime_allocate(EverkernelRuntime* runtime, size_t bytes, int32_t memory,
                                             EverkernelBuffer** buffer, EverkernelView* view, EverkernelError** error) {
  return guarded(error, [&] {
    auto& result = required(buffer, "buffer");
    auto& whole = required(view, "view");
    result =
        make_handle<EverkernelBuffer>(object_of(runtime).allocate<void>(bytes, choice(memory, Memory::host, "memory")));
    whole = {result->object.data(), bytes};
  });
}

EverkernelStatus everkernel_runtime_copy(EverkernelRuntime* runtime, void* to, const void* from, size_t bytes,
                                         EverkernelError** error) {
  return guarded(error, [&] {
    if (bytes > 0 && (to == nullptr || from == nullptr)) refuse_null(to == nullptr ? "to" : "from");
    object_of(runtime).copy({to, bytes}, {from, bytes});
  });
}

}  // extern "C"
}  // namespace everkernel::detail
