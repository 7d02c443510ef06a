// The way into a grid task, with its SMs' steps in a chosen order.
#include <gtest/gtest.h>

#include <memory>

#include "device/protocol/waits.hpp"

namespace everkernel::test {
namespace {

class GridGate : public ::testing::Test {
 protected:
  std::unique_ptr<detail::DeviceQueue> queue_ = std::make_unique<detail::DeviceQueue>();
  detail::Launch launch_{.device = queue_.get(), .sms = 2};
};

TEST_F(GridGate, LetsNobodyInOnceAnSmHasGivenUp) {
  detail::Gate early(launch_, 0);
  EXPECT_FALSE(early.decided());
  EXPECT_FALSE(early.settle());
  detail::Gate late(launch_, 1);
  EXPECT_TRUE(late.decided());
  EXPECT_FALSE(late.settle());
}

// An SM without a tile goes on at once, while the others may be waiting for the slow one at a barrier.
TEST_F(GridGate, LetsASlowSmInAlthoughTheNextHasBeenShut) {
  detail::Gate slow(launch_, 0);
  EXPECT_TRUE(detail::Gate(launch_, 1).settle());
  EXPECT_FALSE(detail::Gate(launch_, 1).settle());
  EXPECT_TRUE(slow.decided());
  EXPECT_TRUE(slow.settle());
  EXPECT_FALSE(detail::Gate(launch_, 0).settle());
}

}  // namespace
}  // namespace everkernel::test
