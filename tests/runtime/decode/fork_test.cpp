// A Decoder in a child of `fork`.
#include <sys/wait.h>
#include <unistd.h>

#include "tests/runtime/decode/fixture.hpp"

namespace everkernel::test {
namespace {

EVERKERNEL_DECODER_SUITE(ForkedProcess);

TEST_P(ForkedProcess, IsRefusedWhileItsParentDecodesOn) {
  std::optional decoder = make_decoder();
  std::optional request = decoder->generate(random_ids(5), {.max_tokens = 6, .ignore_eos = true});
  decoder->step();
  decoder->start_thread();

  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    const auto is_refused = ::testing::Matches(refuses<DeviceError>("made before a fork"));
    const bool refused = is_refused([&] { decoder->step(); }) && is_refused([&] { request->next(); }) &&
                         is_refused([&] { static_cast<void>(decoder->generate({1})); });
    request.reset(), decoder.reset(), model.reset();
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(read_all(*request).size(), 6U);
}

}  // namespace
}  // namespace everkernel::test
