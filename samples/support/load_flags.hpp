// The flags of every sample that loads a model.
#pragma once

#include <CLI/CLI.hpp>

#include "support/loading.hpp"

inline void add_load_flags(CLI::App& app, LoadArguments& to) {
  app.add_option("--dtype", to.dtype, "Of the weights and activations; by default the checkpoint's")
      ->check(CLI::IsMember(kDtypes));
  app.add_option("--quantize", to.quantize, "Rounds the layers' weights to this format while loading")
      ->check(CLI::IsMember(kQuantizations));
  app.add_option("--compress", to.compress, "Keeps bf16 weights in about 12 bits where that loses nothing")
      ->check(CLI::IsMember(kCompressions));
}
