// Says whether everkernel can compile its kernel on this machine, and if not, why not. Exits with 0 if it can.
#include <everkernel/error.hpp>
#include <everkernel/jit.hpp>

#include <CLI/CLI.hpp>
#include <iostream>

int main(int argc, char** argv) try {
  CLI::App app("Reports on the driver, the GPU, each NVRTC and the kernel cache, and tries a compile.");
  everkernel::RuntimeOptions options;
  std::string list;
  app.add_option("--gpu", options.gpu_index, "The GPU's number");
  app.add_option("--nvrtc-home", options.nvrtc_home, "The only place to take NVRTC from");
  const CLI::Option* listed =
      app.add_option("--architectures", list, "Compile for these, as 80,86,90, and not for the GPU");
  CLI11_PARSE(app, argc, argv);

  bool can_compile = true;
  for (const int architecture : *listed ? everkernel::parse_architectures(list) : std::vector{0}) {
    options.compile_for = architecture;
    const everkernel::DoctorReport report = everkernel::doctor(options);
    std::cout << report.text << std::flush;
    can_compile &= report.can_compile;
  }
  return can_compile ? 0 : 1;
} catch (const everkernel::Error& error) {
  std::cerr << "doctor: " << error.what() << '\n';
  return 2;
}
