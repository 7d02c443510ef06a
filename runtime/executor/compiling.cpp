#include "runtime/executor/compiling.hpp"

#include <everkernel/jit.hpp>

#include <fmt/core.h>

namespace everkernel {

std::vector<int> parse_architectures(std::string_view list) { return detail::read_architectures(list); }

namespace detail {

Search search_for(Target target, const RuntimeOptions& options) {
  target.trace = options.trace_tasks > 0;
  target.check_indices = options.check_indices;
  return {.target = target, .nvrtc_home = options.nvrtc_home, .wheels = options.cuda_wheels};
}

std::unique_ptr<Compiler> make_compiler(const Executor& executor, const RuntimeOptions& options) {
  std::optional<Target> target = executor.target();
  if (!target) return nullptr;
  // The GPU would spread smaller blocks over the SMs that are to stay free.
  if (options.sms != 0 && executor.info().kind == Device::gpu) target->most_blocks_per_sm = 1;
  CompilerOptions chosen{.ahead_of_time = options.compile_for != 0, .on_compile = options.on_compile};
  if (!chosen.on_compile)
    chosen.on_compile = [](const std::string& text) { fmt::print(stderr, "everkernel: {}\n", text); };
  auto compiler = std::make_unique<Compiler>(search_for(*target, options), std::move(chosen));
  compiler->require_usable();
  return compiler;
}

}  // namespace detail
}  // namespace everkernel
