#include "jit/compiler.hpp"

#include "device/protocol/layout.hpp"

namespace everkernel::detail {

Kernel Compiler::build(std::span<const Variant> variants) const {
  Target target = target_;
  for (;;) {
    Kernel kernel = build_for(variants, target);
    // What tasks declare `__shared__` comes out of the same memory, and only a compile tells how much that is.
    const int taken = static_cast<int>(round_up(kernel.resources.static_shared_bytes, kCacheLine));
    if (target.shared_bytes + taken <= target_.shared_bytes) return kernel;
    target.shared_bytes = target_.shared_bytes - taken;
  }
}

Kernel Compiler::build_for(std::span<const Variant> variants, const Target& target) const {
  const std::string source = kernel_source(variants, target);
  std::string inputs = nvrtc_.identity() + source;
  std::vector<std::filesystem::path> folders;
  for (const Variant& variant : variants) {
    inputs += read_libraries(*variant.source);
    for (const auto& folder : variant.source->include_folders) inputs += folders.emplace_back(folder).string() + '\0';
  }

  std::optional<NvrtcResult> result = cache_.find(inputs);
  const bool from_cache = result.has_value();
  if (!from_cache) {
    result = nvrtc_.compile(source, folders);
    if (result->cubin.empty()) throw CompileError(explain_failure(result->log, variants));
    cache_.store(inputs, *result);
  }
  const Resources resources = resources_in(result->log);
  return {std::move(result->cubin), std::move(result->log), resources, target.shared_bytes, from_cache};
}

}  // namespace everkernel::detail
