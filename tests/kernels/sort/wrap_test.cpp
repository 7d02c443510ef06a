// The tags by which SMs tell one exchange of counts from the next start anew in each sort, and wrap after 512.
#include <everkernel/sort.hpp>

#include <bit>

#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

EVERKERNEL_SUITE(SortTags);

TEST_P(SortTags, CrossTheirWrapWhenFewSmsHaveManyKeys) {
  // An exchange covers what shared memory holds, under 2^15 pairs on each SM. So four passes take over a thousand.
  const std::uint32_t count = on_gpu() ? 1 << 24 : 1 << 10;
  const auto rank = [&](std::uint32_t position) { return position * 2654435761U % count; };
  std::vector<float> numbers(count);
  for (std::uint32_t i = 0; i < count; ++i) numbers[i] = std::bit_cast<float>(rank(i) * 65);

  Runtime runtime = make_runtime(2);
  const auto keys = runtime.upload(numbers);
  const auto indices = runtime.allocate<std::uint32_t>(count);
  const auto scratch = runtime.allocate<std::byte>(sort_scratch_bytes<float, std::uint32_t>(count));
  const Task task = argsort(keys, keys, indices, scratch);
  runtime.prepare(task);
  runtime.submit(task);
  const std::vector<std::uint32_t> order = runtime.download(indices);
  for (std::uint32_t i = 0; i < count; ++i) ASSERT_EQ(rank(order[i]), i);
}

}  // namespace
}  // namespace everkernel::test
