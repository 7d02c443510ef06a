// The relay by itself, in a state that whole runs seldom reach.
#include "device/protocol/relay.hpp"

#include <gtest/gtest.h>

#include <memory>

namespace everkernel::detail {
namespace {

TEST(RelayAlone, PollsAfterTheLastCommandThoughAnEarlierOneWasToldLater) {
  const auto host = std::make_unique<HostQueue>();
  const auto device = std::make_unique<DeviceQueue>();
  const Launch launch{
      .host = host.get(), .device = device.get(), .number = 1, .sms = 1, .idle_ns = ~0ULL, .longest_stay_ns = ~0ULL};
  Mailbox mailbox{};
  Relay relay(launch, mailbox);
  Command command{};
  command.launch = launch.number;
  command.settled = 1;
  for (std::uint32_t number = 1; number <= 2; ++number) {
    write_head<kSystem>(host->slots[number].head, number, command);
    relay.step(launch, mailbox, command);
    ASSERT_EQ(read_head<kBlock>(mailbox.latest, number, command), Found::whole);
    mailbox.told = mailbox.completed = number;
  }
  relay.step(launch, mailbox, command);

  mailbox.told = 1;
  // Twice, since one poll in a long while is let through anyway.
  EXPECT_FALSE(relay.puts_poll_off(mailbox) || relay.puts_poll_off(mailbox));
}

}  // namespace
}  // namespace everkernel::detail
