// WaitHook: lets a binding keep a lock of its own, such as Python's, through a call that turns out not to wait.
#pragma once

#include <functional>
#include <utility>

namespace everkernel::detail {

/// While one lives, its function is called before its thread first waits in a Decoder. An inner one hides it.
class WaitHook {
 public:
  explicit WaitHook(std::function<void()> function = {}) : function_(std::move(function)) {}
  WaitHook(const WaitHook&) = delete;
  WaitHook& operator=(const WaitHook&) = delete;
  ~WaitHook() { innermost() = outer_; }

  static void call() {
    if (WaitHook* hook = innermost(); hook != nullptr && hook->function_) std::exchange(hook->function_, nullptr)();
  }

 private:
  static WaitHook*& innermost() {
    thread_local WaitHook* hook = nullptr;
    return hook;
  }

  std::function<void()> function_;
  WaitHook* outer_ = std::exchange(innermost(), this);
};

}  // namespace everkernel::detail
