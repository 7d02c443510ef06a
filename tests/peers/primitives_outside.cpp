// The manual's kernels, built without the library.
#include <fstream>
#include <string>

#include "outside.hpp"

namespace everkernel::test {
namespace {

TEST(PrimitivesOutside, TheManualsKernelsCompileAndLink) {
  std::ifstream manual(EVERKERNEL_ROOT "/docs/primitives.md");
  std::string source;
  bool in_kernel = false;
  for (std::string line; std::getline(manual, line);) {
    const bool begins_kernel = line.rfind("#include <", 0) == 0 && line.find(".cuh>") != std::string::npos;
    in_kernel = line != "```" && (in_kernel || begins_kernel);
    if (in_kernel) source += line + '\n';
  }
  const std::string cubin = build_cubin(source, 80);
  EXPECT_NE(cubin.find("sum_odd"), std::string::npos);
  EXPECT_NE(cubin.find("place"), std::string::npos);
}

}  // namespace
}  // namespace everkernel::test
