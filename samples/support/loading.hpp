// What the samples that load a model share: the names of --quantize, and a line of progress.
#pragma once

#include <everkernel/model.hpp>

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <string>
#include <vector>

/// In the order of everkernel::Quantization.
inline const std::vector<std::string> kQuantizations{"none", "int4", "fp8"};

inline std::string name_of(everkernel::Quantization kind) { return kQuantizations.at(static_cast<std::size_t>(kind)); }

/// `quantize` is one of kQuantizations. Progress is shown on a terminal only.
inline everkernel::LoadOptions load_options(const std::string& quantize) {
  everkernel::LoadOptions options;
  options.quantize =
      static_cast<everkernel::Quantization>(std::ranges::find(kQuantizations, quantize) - kQuantizations.begin());
  if (isatty(STDERR_FILENO) != 0) {
    options.progress = [](std::size_t done, std::size_t total) {
      fmt::print(stderr, "\r{:12}\r", done < total ? fmt::format("loading {}%", 100 * done / total) : "");
    };
  }
  return options;
}

inline double seconds_since(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}
