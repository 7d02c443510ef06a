// How the samples load a model: as --dtype, --quantize and --compress say, and with a line of progress.
#pragma once

#include <everkernel/model.hpp>

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <string>

#include "support/names.hpp"

struct LoadArguments {
  std::string dtype = "auto";
  std::string quantize = "none";
  std::string compress = "auto";

  bool operator==(const LoadArguments&) const = default;
};

inline everkernel::Quantization quantization_named(const std::string& name) {
  return static_cast<everkernel::Quantization>(std::ranges::find(kQuantizations, name) - kQuantizations.begin());
}

/// Without a drafter. Progress is shown on a terminal only.
inline everkernel::LoadOptions load_options(const LoadArguments& given) {
  everkernel::LoadOptions options{.dtype = kDtypes.at(given.dtype), .compress = kCompressions.at(given.compress)};
  options.quantize = quantization_named(given.quantize);
  options.draft = "";
  if (isatty(STDERR_FILENO) != 0) {
    options.progress = [](std::size_t done, std::size_t total) {
      fmt::print(stderr, "\r{:12}\r", done < total ? fmt::format("loading {}%", 100 * done / total) : "");
    };
  }
  return options;
}

inline double bits_per_weight(const everkernel::ModelInfo& model) {
  return 8 * static_cast<double>(model.weight_bytes) / static_cast<double>(model.parameters);
}
