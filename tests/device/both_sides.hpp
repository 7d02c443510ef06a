// Lets a test declare code once, for the host's compiler and for NVRTC.
#pragma once

/// Declares the code, and `name`, a string that holds it.
#define EVERKERNEL_BOTH_SIDES(name, ...) \
  __VA_ARGS__                            \
  inline constexpr const char* name = #__VA_ARGS__ "\n"
