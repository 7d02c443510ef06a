// Quantises a tiny checkpoint into the published formats, following their makers' source. The tests in
// tests/python/test_quantized_oracle.py use the makers' own code.
#pragma once

#include <cstdint>
#include <string>

#include "tests/support/checkpoint.hpp"

namespace everkernel::test {

enum class Packing : std::uint8_t {
  awq,
  gptq,
  gptq_borrowing,
  gptq_v2,
  compressed,
  compressed_symmetric,
  fp8,
  nvfp4,
  modelopt
};

struct Recipe {
  Packing packing;
  int block_columns = 32;     ///< Those that share a scale; -1 for all.
  int block_rows = 1;         ///< The same.
  std::uint32_t shuffle = 0;  ///< Unless 0, seeds the activation order.
};

/// Gives the module random codes, zeros and scales, and puts what they mean into its entry in `checkpoint.tensors`.
void quantize_module(TinyCheckpoint& checkpoint, const std::string& module, const Recipe& recipe);

/// Does so for every projection, and writes the weights and the quantization_config.
void quantize_layers(TinyCheckpoint& checkpoint, const Recipe& recipe);

/// As JSON.
std::string quantization_config(const Recipe& recipe);

}  // namespace everkernel::test
