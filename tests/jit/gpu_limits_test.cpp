// Which GPUs can be used, and holding one to the limits of a smaller one.
#include "runtime/executor/gpu_limits.hpp"

#include "runtime/executor/executor.hpp"
#include "tests/jit/toolkits.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

using ::testing::HasSubstr;

TEST(UsableGpus, AreAmpereOrNewerAndLaunchCooperatively) {
  const auto check = [](int architecture, bool cooperative) {
    return [=] { detail::check_usable({Device::gpu, "Card", 40, architecture, 0}, cooperative); };
  };
  EXPECT_THAT(check(75, true), refuses<DeviceError>("Card is an sm_75 GPU, and everkernel needs sm_80"));
  EXPECT_THAT(check(90, false), refuses<DeviceError>("cooperative"));
  EXPECT_NO_THROW(check(80, true)());
}

TEST(GpuLimits, HoldAnH100ToTheResourcesAndThePathsOfASmallerCard) {
  const ScopedVariable architecture("EVERKERNEL_LIMIT_ARCHITECTURE", "sm_89");
  const ScopedVariable sms("EVERKERNEL_LIMIT_SMS", "34");
  const auto limits = detail::GpuLimits::from_environment();
  DeviceInfo gpu{Device::gpu, "H100", 132, 90, 0};
  limits.apply(gpu);
  EXPECT_EQ(gpu.name, "H100 (held to sm_89, 34 SMs)");
  EXPECT_EQ(gpu.sms, 34);
  const detail::Target target = limits.apply(detail::usual_target(90));
  EXPECT_EQ(target.shared_bytes, 99 * 1024);

  const detail::NvrtcResult result = usual_nvrtc().compile({R"(#include <device/ptx.cuh>
    #if EVERKERNEL_BULK_COPY || defined(__CUDA_ARCH_FEAT_SM90_ALL) || __CUDA_ARCH__ != 890
    #error Hopper
    #endif
    __global__ void kernel() { NV_IF_TARGET(NV_PROVIDES_SM_90, (static_assert(false);)) })",
                                                            target});
  EXPECT_THAT(result.log, HasSubstr("for 'sm_90'"));
}

TEST(GpuLimits, RefuseWhatIsNoLimit) {
  for (const auto& [name, value] :
       std::vector<std::pair<const char*, const char*>>{{"EVERKERNEL_LIMIT_SMS", "0"},
                                                        {"EVERKERNEL_LIMIT_SMS", "34 SMs"},
                                                        {"EVERKERNEL_LIMIT_ARCHITECTURE", "75"},
                                                        {"EVERKERNEL_LIMIT_ARCHITECTURE", "80,86"}}) {
    const ScopedVariable variable(name, value);
    EXPECT_THAT([] { detail::GpuLimits::from_environment(); }, refuses<InvalidArgument>(name)) << value;
  }
  DeviceInfo gpu{Device::gpu, "A100", 108, 80, 0};
  EXPECT_THAT([&] { detail::GpuLimits{.architecture = 89}.apply(gpu); }, refuses<InvalidArgument>("newer than A100"));
}

}  // namespace
}  // namespace everkernel::test
