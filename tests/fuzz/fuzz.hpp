// What the libFuzzer targets share. An input must be read or refused: any other exception ends the run.
#pragma once

#include <everkernel/error.hpp>

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string_view>

namespace everkernel::fuzz {

/// Each target defines it.
void read(std::string_view input);

inline void require(bool promise, const char* what) {
  if (!promise) throw std::logic_error(what);
}

template <class Function>
void unless_refused(Function function) {
  try {
    function();
  } catch (const CheckpointError&) {
    // The right answer to most inputs.
  }
}

}  // namespace everkernel::fuzz

// NOLINTNEXTLINE(readability-identifier-naming, misc-definitions-in-headers)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  everkernel::fuzz::unless_refused([&] { everkernel::fuzz::read({reinterpret_cast<const char*>(data), size}); });
  return 0;
}
