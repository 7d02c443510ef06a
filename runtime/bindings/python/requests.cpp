// Token, Turn, Request and Watcher, and the callbacks of a turn.
//
// Python runs a signal's handler between any two instructions of its own. So that Ctrl-C loses no token, no Python code
// runs between the library's giving up a token and the caller's getting it, and signals are handled just before.
#include "runtime/bindings/python/requests.hpp"

#include <everkernel/watcher.hpp>

#include <nanobind/ndarray.h>

#include <exception>
#include <utility>

#include "runtime/bindings/python/kept.hpp"
#include "runtime/bindings/python/module.hpp"
#include "runtime/executor/waiter.hpp"

namespace everkernel::detail {
namespace {

using OwnedTurn = Owned<Turn, GilReleasedToWait>;
using FloatArray = nb::ndarray<nb::numpy, const float, nb::ndim<1>>;

/// What a turn fails with when its callback raises. The Python Request keeps the exception itself.
class CallbackRaised : public Error {
 public:
  CallbackRaised(const nb::python_error& error, nb::handle request)
      : Error(error.what()), exception_(std::make_shared<const Kept>(request, error.value())) {}

  [[nodiscard]] nb::object exception() const { return exception_->get(); }

 private:
  std::shared_ptr<const Kept> exception_;
};

void translate_callback_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const CallbackRaised& error) {
    const nb::object exception = error.exception();
    if (exception.is_none()) throw;
    PyErr_SetObject(exception.type().ptr(), exception.ptr());
  }
}

/// `listener` is the Python Request and its two callbacks.
template <class Convert>
void call_listener(const Kept& listener, std::size_t index, const Request& handle, Convert argument) {
  const GilHeld gil;
  const nb::object all = listener.get();
  if (all.is_none()) return;
  const nb::object request = all[0];
  const nb::object callback = all[index];
  // Another thread's step may come before `generate` has returned.
  if (!nb::hasattr(request, "_handle")) request.attr("_handle") = OwnedRequest(handle);
  const nb::tuple arguments = nb::make_tuple(request, argument());
  try {
    raise_signals();
  } catch (const nb::python_error&) {
    std::throw_with_nested(InterruptedBeforeCall("A signal came before a callback."));
  }
  try {
    PyObject* returned = or_sleep([&] { return PyObject_CallObject(callback.ptr(), arguments.ptr()); });
    if (returned == nullptr) throw nb::python_error();
    Py_DECREF(returned);
  } catch (const nb::python_error& error) {
    // KeyboardInterrupt and SystemExit are meant for the thread, wherever it happens to be.
    if (!error.matches(PyExc_Exception)) std::throw_with_nested(Interrupted("A callback was interrupted."));
    throw CallbackRaised(error, request);
  }
}

/// Each part is a list of ids, or the address and number of some floats and whether they are on the device.
Input input_from(const nb::list& parts) {
  Input input;
  for (const nb::handle part : parts) {
    if (nb::isinstance<nb::list>(part)) {
      input.add_ids(from_python<std::vector<std::int32_t>>("a token id", part));
      continue;
    }
    const auto* rows = reinterpret_cast<const float*>(nb::cast<std::uintptr_t>(part[0]));
    const auto count = nb::cast<std::size_t>(part[1]);
    nb::cast<bool>(part[2]) ? input.add_device_embeddings({rows, count}) : input.add_embeddings({rows, count});
  }
  return input;
}

using ReadToken = Typed<std::optional<Token>>;

/// `get_turn` may wait. Its Turn is not the request's last handle, and so may end with the GIL held.
template <class GetTurn>
ReadToken read_token(GetTurn get_turn, std::optional<Token> (Turn::*read)()) {
  std::optional<Turn> turn;
  std::optional<Token> token = seldom_waiting([&] { return (turn.emplace(get_turn()).*read)(); });
  if (!token) return nb::none();
  nb::object read_one = nb::cast(std::move(*token));
  try {
    raise_signals();
  } catch (const nb::python_error&) {
    auto& unread = nb::cast<Token&>(read_one);
    seldom_waiting([&] { turn->put_back(std::move(unread)); });
    throw;
  }
  return read_one;
}

FloatArray array_of_floats(const std::vector<float>& values) {
  static constexpr float kNowhere = 0;
  return FloatArray(values.empty() ? &kNowhere : values.data(), {values.size()});
}

void bind_token(nb::module_& module) {
  const auto top = [](const Token& self) {
    nb::typed<nb::list, nb::typed<nb::tuple, int, float>> pairs;
    for (const TopToken& entry : self.top) pairs.append(nb::make_tuple(entry.token, entry.log_probability));
    return pairs;
  };
  nb::class_<Token>(module, "Token",
                    "A generated token. All but `id` is zero or empty unless the request asked for it.")
      .def_ro("id", &Token::id)
      .def_ro("log_probability", &Token::log_probability)
      .def_prop_ro("top", top, "Pairs of id and log-probability.")
      .def_prop_ro("logits", [](const Token& self) { return array_of_floats(self.logits); })
      .def_prop_ro("hidden", [](const Token& self) { return array_of_floats(self.hidden); })
      .def("__index__", [](const Token& self) { return self.id; })
      .def("__repr__", [](const Token& self) {
        return nb::str("Token(id={}, log_probability={})").format(self.id, self.log_probability);
      });
}

nb::typed<nb::list, Token> prompt_scores(const OwnedTurn& turn) {
  nb::typed<nb::list, Token> scores;
  for (Token& token : seldom_waiting([&] { return turn->prompt_scores(); })) scores.append(std::move(token));
  return scores;
}

// `keep` is the Python Request, which a `functools.partial` of these thereby keeps alive.
void bind_turn(nb::module_& module) {
  nb::class_<OwnedTurn>(module, "Turn")
      .def("poll", [](const OwnedTurn& self) { return read_token([&] { return *self; }, &Turn::poll); })
      .def("next",
           [](const OwnedTurn& self, nb::handle /*keep*/) { return read_token([&] { return *self; }, &Turn::next); })
      .def("ready", [](const OwnedTurn& self) { return seldom_waiting([&] { return self->ready(); }); })
      .def("wait_ready", [](const OwnedTurn& self) { seldom_waiting([&] { self->wait_ready(); }); })
      .def("statistics", [](const OwnedTurn& self) { return ask_quickly([&] { return self->statistics(); }); })
      .def("prompt_scores", &prompt_scores)
      .def("finish", [](const OwnedTurn& self) { return ask_quickly([&] { return self->finish(); }); });
}

void bind_watcher(nb::module_& module) {
  nb::class_<Watcher>(module, "Watcher")
      .def(nb::init<>())
      .def("descriptor", &Watcher::descriptor)
      .def("add", [](Watcher& self, const OwnedTurn& turn,
                     std::uint64_t key) { seldom_waiting([&] { self.add(*turn, key); }); })
      .def("take", &Watcher::take);
}

void resume_request(const OwnedRequest& self, nb::handle token, const nb::bytes& mask) {
  Answer answer{.allowed = {static_cast<const std::uint32_t*>(mask.data()), mask.size() / sizeof(std::uint32_t)}};
  if (!token.is_none()) answer.token = from_python<std::int32_t>("token", token);
  seldom_waiting([&] { self->resume(answer); });
}

}  // namespace

TurnArguments::TurnArguments(const nb::list& parts, nb::handle given, const nb::tuple& listener)
    : input(input_from(parts)), options(from_python<RequestOptions>("the options", given)) {
  const bool has_on_token = !listener[1].is_none();
  const bool has_on_finish = !listener[2].is_none();
  if (!has_on_token && !has_on_finish) return;
  const auto kept = std::make_shared<const Kept>(listener[0].attr("_decoder"), listener);
  if (has_on_token) {
    options.on_token = [kept](Request& request, const Token& token) {
      call_listener(*kept, 1, request, [&] { return nb::cast(token, nb::rv_policy::copy); });
    };
  }
  if (has_on_finish) {
    options.on_finish = [kept](Request& request, Finish finish) {
      call_listener(*kept, 2, request, [&] { return to_python(finish); });
    };
  }
}

void bind_requests(nb::module_& module) {
  nb::register_exception_translator(translate_callback_error);
  bind_token(module);
  bind_turn(module);
  bind_watcher(module);
  nb::class_<OwnedRequest>(module, "Request")
      .def("turn", [](const OwnedRequest& self) { return OwnedTurn(seldom_waiting([&] { return self->turn(); })); })
      .def("poll", [](const OwnedRequest& self) { return read_token([&] { return self->turn(); }, &Turn::poll); })
      .def("next", [](const OwnedRequest& self) { return read_token([&] { return self->turn(); }, &Turn::next); })
      .def("wait", [](const OwnedRequest& self) { return seldom_waiting([&] { return self->wait(); }); })
      .def("finish", [](const OwnedRequest& self) { return ask_quickly([&] { return self->finish(); }); })
      .def("error", [](const OwnedRequest& self) { return ask_quickly([&] { return self->error(); }); })
      .def("seed", [](const OwnedRequest& self) { return ask_quickly([&] { return self->seed(); }); })
      .def("tokens", [](const OwnedRequest& self) { return ask_quickly([&] { return self->tokens(); }); })
      .def("length", [](const OwnedRequest& self) { return ask_quickly([&] { return self->length(); }); })
      .def("waiting", [](const OwnedRequest& self) { return ask_quickly([&] { return self->waiting(); }); })
      .def("logits",
           [](const OwnedRequest& self) {
             const std::span<const float> logits = seldom_waiting([&] { return self->logits(); });
             return nb::bytes(logits.data(), logits.size_bytes());
           })
      .def("resume", &resume_request, nb::arg().none(), nb::arg())
      .def("propose",
           [](const OwnedRequest& self, const nb::list& given) {
             const auto draft = from_python<std::vector<std::int32_t>>("a token id", given);
             seldom_waiting([&] { self->propose(draft); });
           })
      .def("cancel", [](const OwnedRequest& self) { seldom_waiting([&] { self->cancel(); }); })
      .def("rewind",
           [](const OwnedRequest& self, nb::handle given) {
             const auto length = from_python<std::size_t>("length", given);
             seldom_waiting([&] { self->rewind(length); });
           })
      .def("extend",
           [](const OwnedRequest& self, const nb::list& parts, nb::handle options, const nb::tuple& listener) {
             const TurnArguments turn(parts, options, listener);
             without_gil([&] { self->extend(turn.input, turn.options); });
           })
      .def("fork", [](const OwnedRequest& self, const nb::list& parts, nb::handle options, const nb::tuple& listener) {
        const TurnArguments turn(parts, options, listener);
        return OwnedRequest(without_gil([&] { return self->fork(turn.input, turn.options); }));
      });
}

}  // namespace everkernel::detail
