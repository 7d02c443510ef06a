// Runs the cases that tests/python/test_sampling_oracle.py works out with transformers.
#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "tests/kernels/sampling/problem.hpp"

namespace everkernel::test {
namespace {

EVERKERNEL_SUITE(SamplingOracle);

/// An array of the file: its length as 32 bits, then its elements.
template <class T>
std::vector<T> read_array(std::istream& file) {
  std::uint32_t size = 0;
  file.read(reinterpret_cast<char*>(&size), sizeof size);
  std::vector<T> values(size);
  file.read(reinterpret_cast<char*>(values.data()), static_cast<std::streamsize>(size * sizeof(T)));
  return values;
}

TEST_P(SamplingOracle, KeepsWhatTransformersKeeps) {
  const char* path = std::getenv("EVERKERNEL_SAMPLING_CASES");
  if (path == nullptr) GTEST_SKIP() << "tests/python/test_sampling_oracle.py runs this.";
  std::ifstream file(path, std::ios::binary);
  file.exceptions(std::ios::failbit);

  Sampler sampler(make_runtime());
  int cases = 0;
  int borders = 0;
  for (; file.peek() != EOF; ++cases) {
    const auto name = read_array<char>(file);
    SCOPED_TRACE(std::string(name.begin(), name.end()));
    SamplingProblem problem{.logits = read_array<float>(file),
                            .requests = {{.parameters = read_array<SamplingParameters>(file).at(0)}},
                            .counts = read_array<std::uint32_t>(file),
                            .bias = read_array<float>(file),
                            .masks = read_array<std::uint32_t>(file)};
    problem.requests[0].use_counts = !problem.counts.empty();
    problem.requests[0].use_bias = !problem.bias.empty();
    problem.requests[0].use_mask = !problem.masks.empty();
    const auto kept = read_array<std::int32_t>(file);
    const auto beside_border = read_array<std::int32_t>(file);

    const auto ours = kept_tokens(problem);
    EXPECT_TRUE(ours == kept) << "transformers keeps " << kept.size() << " tokens and everkernel " << ours.size();
    // The device never lists the kept set, so it is asked about the tokens on either side of the border.
    for (const std::int32_t token : beside_border) {
      const std::optional<bool> drawn = sampler.can_draw(problem, token);
      if (!drawn) continue;
      EXPECT_EQ(*drawn, std::ranges::binary_search(kept, token)) << "token " << token;
      ++borders;
    }
  }
  std::cout << cases << " cases, " << borders << " border tokens\n";
  EXPECT_GT(borders, cases);
}

}  // namespace
}  // namespace everkernel::test
