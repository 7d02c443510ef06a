// The device code that the build copied into the library, with stand-ins for a few standard headers.
#pragma once

#include <algorithm>
#include <span>
#include <string_view>

namespace everkernel::detail {

struct BundledHeader {
  const char* name;
  const char* text;
};

std::span<const BundledHeader> bundled_headers();

/// Null if there is none.
inline const BundledHeader* bundled_header_named(std::string_view name) {
  const auto headers = bundled_headers();
  const auto found = std::ranges::find_if(headers, [&](const BundledHeader& header) { return header.name == name; });
  return found == headers.end() ? nullptr : &*found;
}

}  // namespace everkernel::detail
