// Requests in Python's hands, and what it gives to begin a turn.
#pragma once

#include <everkernel/request.hpp>

#include "runtime/bindings/python/convert.hpp"

namespace everkernel::detail {

using OwnedRequest = Owned<Request, GilReleasedToWait>;

/// Like `ask`, for a call that seldom waits.
template <class Function>
auto ask_quickly(Function function) {
  return to_python(seldom_waiting(function));
}

struct TurnArguments {
  /// `listener` is the Python Request, and its `on_token` and `on_finish`, which may be None.
  TurnArguments(const nb::list& parts, nb::handle given, const nb::tuple& listener);

  Input input;
  RequestOptions options;
};

}  // namespace everkernel::detail
