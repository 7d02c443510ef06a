// A type that loops over its share, and whether the JIT would run it in passes.
#pragma once

#include <everkernel/runtime.hpp>

#include <fmt/core.h>

#include "jit/occupancy.hpp"
#include "runtime/graph/private.hpp"

namespace everkernel::test {

struct LoopArguments {
  In<std::uint32_t> from;
  InOut<std::uint32_t> to;
  InOut<std::uint32_t> counts;
};

inline constexpr const char* kPlainLoop = R"(
  const auto [begin, end] = tile.share(on.to.size());
  for (auto i = begin + threadIdx.x; i < end; i += everkernel::kBlockThreads) on.to[i] += on.from[i];)";

inline TypeDefinition<LoopArguments> loop_type(std::string_view body, std::string_view shared = "") {
  return {.name = "Loop",
          .source = fmt::format(R"(#include <everkernel/for_each.hpp>
            struct Loop {{
              struct Arguments {{ everkernel::In<std::uint32_t> from; everkernel::InOut<std::uint32_t> to, counts; }};
              {}
              static __device__ void run(const Arguments& on, everkernel::Tile tile{}) {{ {} }}
            }};)",
                                shared, shared.empty() ? "" : ", Shared&", body)};
}

/// Its PTX in passes, or nothing if it does not run in them.
inline std::string ptx_in_passes(const detail::Nvrtc& nvrtc, const TypeDefinition<LoopArguments>& definition,
                                 int architecture = 90) {
  const auto type = detail::Private::type(TaskType<LoopArguments>(definition)({}));
  const detail::Variant variant{type, std::make_shared<detail::TypeSource>(detail::read_type_source(type->definition))};
  const detail::Target target = detail::usual_target(architecture);
  const auto compile = [&](const std::string& macro) {
    detail::NvrtcResult result = nvrtc.compile({macro + detail::source_alone(variant, 0, target, 1), target});
    if (result.ptx.empty()) throw CompileError(result.log);
    return result;
  };
  const std::string macro = detail::passes_macro(variant, compile(""));
  const std::string ptx = macro.empty() ? "" : compile(macro).ptx;
  return detail::refuses_passes(ptx) ? "" : ptx;
}

}  // namespace everkernel::test
