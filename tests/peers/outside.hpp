// Builds somebody else's kernel with NVRTC and link-time optimisation, as a renderer might.
#pragma once

#include <gtest/gtest.h>
#include <nvJitLink.h>
#include <nvrtc.h>

#include <string>
#include <vector>

namespace everkernel::test {

inline std::string compile(const std::string& source, int architecture) {
  const std::string target = "-arch=sm_" + std::to_string(architecture);
  const std::vector<const char*> options{"--std=c++17",
                                         "--use_fast_math",
                                         "-rdc=true",
                                         "-dlto",
                                         target.c_str(),
                                         "-I" EVERKERNEL_ROOT "/kernels/sort/include",
                                         "-I" EVERKERNEL_ROOT "/kernels/primitives/include",
                                         "-I" EVERKERNEL_TOOLKIT_INCLUDE,
                                         "-I" EVERKERNEL_TOOLKIT_INCLUDE "/cccl"};
  nvrtcProgram program = nullptr;
  nvrtcCreateProgram(&program, source.c_str(), "renderer.cu", 0, nullptr, nullptr);
  const nvrtcResult result = nvrtcCompileProgram(program, static_cast<int>(options.size()), options.data());
  std::size_t size = 0;
  nvrtcGetProgramLogSize(program, &size);
  std::string log(size, '\0');
  nvrtcGetProgramLog(program, log.data());
  EXPECT_EQ(result, NVRTC_SUCCESS);
  EXPECT_STREQ(log.c_str(), "");
  size = 0;
  nvrtcGetLTOIRSize(program, &size);
  std::string code(size, '\0');
  nvrtcGetLTOIR(program, code.data());
  nvrtcDestroyProgram(&program);
  return code;
}

inline std::string build_cubin(const std::string& source, int architecture) {
  std::string code = compile(source, architecture);
  const std::string target = "-arch=sm_" + std::to_string(architecture);
  std::vector<const char*> options{"-lto", target.c_str()};
  nvJitLinkHandle link = nullptr;
  if (nvJitLinkCreate(&link, options.size(), options.data()) != NVJITLINK_SUCCESS) return {};
  std::string cubin;
  if (nvJitLinkAddData(link, NVJITLINK_INPUT_LTOIR, code.data(), code.size(), "renderer") == NVJITLINK_SUCCESS &&
      nvJitLinkComplete(link) == NVJITLINK_SUCCESS) {
    std::size_t size = 0;
    nvJitLinkGetLinkedCubinSize(link, &size);
    cubin.resize(size);
    nvJitLinkGetLinkedCubin(link, cubin.data());
  }
  nvJitLinkDestroy(&link);
  return cubin;
}

}  // namespace everkernel::test
