// A Decoder in a child of `fork`.
#include <sys/wait.h>
#include <unistd.h>

#include <latch>
#include <thread>

#include "tests/runtime/decode/fixture.hpp"

namespace everkernel::test {
namespace {

EVERKERNEL_DECODER_SUITE(ForkedProcess);

TEST_P(ForkedProcess, IsRefusedWhileItsParentDecodesOn) {
  std::optional decoder = make_decoder();
  decoder->start_thread();
  // A sanitizer's allocator stays locked in the child if another thread was in it. So each thread must have started and
  // come to rest, but for one that only takes the Decoder's lock.
  decoder->generate({1}, {.max_tokens = 1, .on_finish = [](Request&, Finish) {}}).wait();
  std::optional request =
      decoder->generate(random_ids(5), {.max_tokens = 6, .ignore_eos = true, .lock_step = LockStep::tokens});
  while (decoder->step()) continue;
  std::latch has_started(1);
  std::jthread locking([&](const std::stop_token& stop) {
    has_started.count_down();
    while (!stop.stop_requested()) static_cast<void>(decoder->has_thread());
  });
  has_started.wait();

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
  locking = {};
  while (request->wait()) request->resume({});
  EXPECT_EQ(read_all(*request).size(), 6U);
}

}  // namespace
}  // namespace everkernel::test
