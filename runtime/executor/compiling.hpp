// What a Runtime's options mean to the compiler.
#pragma once

#include "runtime/executor/executor.hpp"

namespace everkernel::detail {

Search search_for(Target target, const RuntimeOptions& options);

/// Null if the executor needs none. Throws CompileError if no kernel can be had for it.
std::unique_ptr<Compiler> make_compiler(const Executor& executor, const RuntimeOptions& options);

}  // namespace everkernel::detail
