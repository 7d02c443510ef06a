// Reports on all that the JIT depends on.
#include <everkernel/jit.hpp>

#include <fmt/core.h>

#include "runtime/cuda/driver.hpp"
#include "runtime/executor/compiling.hpp"

namespace everkernel {
namespace detail {
namespace {

struct ProbeArguments {
  Out<float> out;
};

// It takes a header of each kind: the toolkit's, CCCL's and the library's own.
constexpr const char* kProbeSource = R"(#include <cooperative_groups.h>
#include <cuda_fp16.h>
#include <cub/warp/warp_reduce.cuh>

struct Probe {
  struct Arguments { everkernel::Out<float> out; };
  using Reduce = cub::WarpReduce<float>;
  struct Shared { Reduce::TempStorage warps[everkernel::kBlockThreads / 32]; };

  static __device__ void run(const Arguments& arguments, everkernel::Tile, Shared& shared) {
    cooperative_groups::this_grid().sync();
    arguments.out[0] = Reduce(shared.warps[threadIdx.x / 32]).Sum(__half2float(__float2half(arguments.out[1])));
  }
};
)";

class Doctor {
 public:
  explicit Doctor(const RuntimeOptions& options) : options_(options) {}

  DoctorReport examine() && {
    describe_driver();
    try {
      Compiler compiler(search_for(choose_target(), options_), {.cache = KernelCache("")});
      const std::string trial = try_compiling(compiler);
      describe(compiler.findings());
      describe_cache(compiler.findings().target.architecture);
      line("Test compile", trial);
    } catch (const Error& error) {
      fix_ = error.what();
    }
    if (!fix_.empty()) line("To fix", fix_);
    report_.text += report_.can_compile ? "The JIT can compile.\n" : "The JIT cannot compile.\n";
    return std::move(report_);
  }

 private:
  void line(std::string_view label, std::string_view text) { report_.text += fmt::format("{:<14}{}\n", label, text); }

  void describe_driver() try {
    const auto driver = Driver::find();
    if (!driver) return line("Driver", "none, or it shows this process no GPU. A Runtime would use the CPU.");
    int version = 0;
    int count = 0;
    EVERKERNEL_CUDA(*driver, cuDriverGetVersion, &version);
    EVERKERNEL_CUDA(*driver, cuDeviceGetCount, &count);
    line("Driver", fmt::format("for CUDA {}.{}; it shows {} GPU{}", version / 1000, version % 1000 / 10, count,
                               count == 1 ? "" : "s"));
  } catch (const Error& error) {
    line("Driver", error.what());
  }

  /// Throws DeviceError if there is a GPU that cannot be used.
  Target choose_target() {
    const int named = options_.compile_for != 0 ? options_.compile_for : options_.check_architecture;
    if (const auto gpu = named == 0 && options_.device != Device::cpu ? make_gpu_executor(options_) : nullptr) {
      const DeviceInfo& info = gpu->info();
      const Target target = gpu->target().value();
      line(fmt::format("GPU {}", options_.gpu_index),
           fmt::format("{}: sm_{}, {} SMs, {} KiB of shared memory a block, {}", info.name, info.architecture, info.sms,
                       target.shared_bytes / 1024, readable_bytes(info.memory_bytes)));
      return target;
    }
    const int architecture = named == 0 ? kOldestArchitecture : read_architectures(std::to_string(named)).front();
    line("GPU", fmt::format("none in use, so this is for sm_{}", architecture));
    return usual_target(architecture);
  }

  std::string try_compiling(Compiler& compiler) {
    const auto type =
        make_record(TypeDefinition<ProbeArguments>{.name = "Probe", .source = kProbeSource, .scope = Scope::grid});
    const Variant variant{type, std::make_shared<const TypeSource>(read_type_source(type->definition))};
    try {
      const Kernel kernel = compiler.build({&variant, 1});
      report_.can_compile = true;
      return fmt::format("passed with NVRTC {}, in {:.1f} s", kernel.compiler.text(), compiler.seconds());
    } catch (const CompileError& error) {
      if (compiler.findings().best() == nullptr) {
        fix_ = compiler.findings().cure();
        return "not run: no NVRTC serves";
      }
      fix_ =
          "The files of that NVRTC seem damaged or mixed. Install them again, or point EVERKERNEL_CUDA_HOME at others.";
      const std::string_view message = error.what();
      return fmt::format("failed: {}", message.substr(0, message.find('\n')));
    }
  }

  void describe(const Findings& findings) {
    if (!findings.setting.empty()) {
      line("Search",
           fmt::format("{}, as {} says", findings.forbidden ? "none" : "in one place only", findings.setting));
    }
    if (findings.candidates.empty()) line("NVRTC", "none found");
    for (const Candidate& candidate : findings.candidates) {
      const auto& [origin, toolkit, objection] = candidate;
      const bool has_version = toolkit.version != Version{};
      line(has_version ? "NVRTC " + toolkit.version.text() : "NVRTC",
           toolkit.nvrtc.empty() ? "from " + origin : fmt::format("from {}: {}", origin, toolkit.nvrtc.string()));
      if (toolkit.headers != Version{}) {
        std::string folders;
        for (const auto& folder : toolkit.include_folders) folders += (folders.empty() ? "" : ", ") + folder.string();
        line("", fmt::format("headers of CUDA {}: {}", toolkit.headers.text(), folders));
      }
      if (toolkit.cccl.version != Version{}) {
        line("", fmt::format("CCCL {}: {}", toolkit.cccl.version.text(), toolkit.cccl.folder.string()));
      }
      if (!objection.empty()) {
        line("", "passed over: " + objection);
      } else {
        line("", &candidate == findings.best() ? "taken" : "not taken: it would serve, but an earlier one does");
      }
    }
  }

  void describe_cache(int architecture) {
    const KernelCache cache;
    line("Cache", cache.folder().empty() ? "none" : cache.folder().string());
    if (!cache.is_writable()) {
      line("", "It cannot be written, so each start compiles again. Point EVERKERNEL_CACHE_DIR at a folder that can.");
    }
    if (const std::size_t ahead = cache.count_ahead(architecture); ahead > 0) {
      line("", fmt::format("kernels compiled ahead of time for sm_{}: {}", architecture, ahead));
    }
  }

  const RuntimeOptions& options_;
  DoctorReport report_;
  std::string fix_;
};

}  // namespace
}  // namespace detail

DoctorReport doctor(const RuntimeOptions& options) { return detail::Doctor(options).examine(); }

}  // namespace everkernel
