#include "tests/runtime/decode/allocations.hpp"

#include <algorithm>
#include <cstdlib>
#include <new>

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define EVERKERNEL_SANITIZED
#elif defined(__has_feature)
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
#define EVERKERNEL_SANITIZED
#endif
#endif

namespace {

constexpr std::size_t kNoLimit = ~std::size_t{0};
thread_local std::size_t allocation_count = 0;
thread_local std::size_t allocation_limit = kNoLimit;

}  // namespace

#ifdef EVERKERNEL_SANITIZED
bool everkernel::test::watches_allocations() { return false; }
#else
bool everkernel::test::watches_allocations() { return true; }

[[gnu::noinline]] void* operator new(std::size_t bytes) {
  void* memory = allocation_count++ < allocation_limit ? std::malloc(std::max<std::size_t>(bytes, 1)) : nullptr;
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }
#endif

namespace everkernel::test {

std::size_t allocations() { return allocation_count; }

AllocationLimit::AllocationLimit(std::size_t allowed) { allocation_limit = allocation_count + allowed; }
AllocationLimit::~AllocationLimit() { allocation_limit = kNoLimit; }

}  // namespace everkernel::test
