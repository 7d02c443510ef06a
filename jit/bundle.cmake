# Writes OUTPUT, a source file that holds each of FILES as text under the name by which it is included.

# NVRTC has no standard headers. These few let one file declare an argument struct for both sides.
set(entries [[
    {"cstdint", R"(#pragma once
#include <cuda/std/cstddef>
#include <cuda/std/cstdint>
namespace std {
using ::cuda::std::int8_t, ::cuda::std::int16_t, ::cuda::std::int32_t, ::cuda::std::int64_t, ::cuda::std::intptr_t;
using ::cuda::std::uint8_t, ::cuda::std::uint16_t, ::cuda::std::uint32_t, ::cuda::std::uint64_t, ::cuda::std::uintptr_t;
using ::cuda::std::size_t, ::cuda::std::ptrdiff_t;
}
)"},
]])
foreach(name cstddef stdint.h stddef.h)
  string(APPEND entries "    {\"${name}\", \"#include <cstdint>\\n\"},\n")
endforeach()

foreach(file IN LISTS FILES)
  file(READ ${file} text)
  string(REGEX REPLACE "^.*/include/" "" name ${file})
  string(APPEND entries "    {\"${name}\", R\"bundled(${text})bundled\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"jit/bundled_headers.hpp\"

namespace everkernel::detail {

constexpr BundledHeader kHeaders[] = {
${entries}};

std::span<const BundledHeader> bundled_headers() { return kHeaders; }

}  // namespace everkernel::detail
")
