// What the doctor says of a machine that is broken. tests/samples/test_doctor.py sees a sound one.
#include <everkernel/jit.hpp>

#include "tests/jit/toolkits.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

using ::testing::AllOf;
using ::testing::EndsWith;
using ::testing::HasSubstr;

TEST(Doctor, ListsEachNvrtcWithItsHeadersItsFaultAndTheFix) {
  const Folder home;
  const ScopedVariable cache("EVERKERNEL_CACHE_DIR", home.write("a file", "") / "cache");
  pretend_nvrtc(home, "cu13/lib", {13, 0});
  pretend_headers(home, "cu13/include", {13, 0});
  pretend_cccl(home, "cu13/include/cccl", {3, 1});
  pretend_nvrtc(home, "cuda_nvrtc/lib", {12, 4});
  const DoctorReport report = doctor({.nvrtc_home = home.path, .compile_for = 120});
  EXPECT_FALSE(report.can_compile);
  EXPECT_THAT(report.text,
              AllOf(HasSubstr(home.path / "cu13/lib/libnvrtc.so.13"), HasSubstr("headers of CUDA 13.0"),
                    HasSubstr("CCCL 3.1"), HasSubstr("passed over: It cannot be loaded"),
                    HasSubstr("passed over: NVRTC 12.4 cannot compile for sm_120"), HasSubstr("It cannot be written"),
                    HasSubstr("Correct the option nvrtc_home"), EndsWith("The JIT cannot compile.\n")));
}

TEST(Doctor, FindsDamagedHeadersByItsTestCompile) {
  const Folder cccl;
  pretend_cccl(cccl, ".", {3, 0});
  cccl.write("nv/target", "#error damaged\n");
  const ScopedVariable variable("EVERKERNEL_CCCL_DIR", cccl.path);
  const DoctorReport report = doctor({.device = Device::cpu});
  EXPECT_FALSE(report.can_compile);
  EXPECT_THAT(report.text, AllOf(HasSubstr("failed: "), HasSubstr("damaged\n"), HasSubstr("Install them again")));
}

TEST(Doctor, ReportsAWrongOptionInsteadOfThrowing) {
  EXPECT_THAT(doctor({.compile_for = 75}).text, HasSubstr("sm_75 is too old"));
}

}  // namespace
}  // namespace everkernel::test
