#include "runtime/executor/cpu_sm.hpp"

#include <optional>

#include "device/own_types.hpp"
#include "device/protocol/clerk.hpp"
#include "device/protocol/herald.hpp"
#include "device/protocol/relay.hpp"
#include "device/protocol/stray_index.hpp"
#include "device/protocol/tiles.hpp"
#include "device/protocol/trace.hpp"
#include "device/protocol/waits.hpp"
#include "device/protocol/watchdog.hpp"
#include "runtime/executor/backoff.hpp"
#include "runtime/graph/regions.hpp"

namespace everkernel::detail {
namespace {

/// While it lives, an index beyond a view's end on this thread is reported, and throws.
class IndexCheck {
 public:
  IndexCheck(Health& health, const Work& work) : health_(health), work_(work) {
    current() = this;
    on_stray_index = [](const void* view, std::size_t index, std::size_t size) {
      report_stray_index(current()->health_, current()->work_, view, index, size);
      throw DeviceError("An index is out of range.");
    };
  }
  IndexCheck(const IndexCheck&) = delete;
  IndexCheck& operator=(const IndexCheck&) = delete;
  ~IndexCheck() { on_stray_index = nullptr; }

 private:
  static const IndexCheck*& current() {
    thread_local const IndexCheck* check = nullptr;
    return check;
  }

  Health& health_;
  const Work& work_;
};

class CpuSm {
 public:
  CpuSm(const Launch& launch, std::uint32_t sm, std::span<const Variant> variants, bool check_indices,
        const std::function<void(const char*)>& on_exception)
      : launch_(launch),
        sm_(sm),
        variants_(variants),
        check_indices_(check_indices),
        on_exception_(on_exception),
        clerk_(launch, sm) {
    if (sm + 1 == launch.sms) front_.emplace(Front{Relay(launch, mailbox_), Herald(launch)});
    if (launch.trace.capacity > 0) trace_.emplace(launch, sm, Track::runs);
  }

  void run() {
    while (wait_until([&] { return clerk_.next(launch_, front_ ? &mailbox_ : nullptr, command_, work_, 1); })) {
      if (work_.instruction.has(Instruction::kLeave) || !await_dependencies() || !run_tiles()) return;
      Signal(work_).send(launch_, mailbox_);
    }
  }

 private:
  /// The jobs of the SM that faces the host.
  struct Front {
    Relay relay;
    Herald herald;
    Command relayed{};
    Command heralded{};
  };

  void serve_host() {
    if (!front_) return;
    front_->herald.step(launch_, mailbox_, front_->heralded, [] { return false; });
    front_->relay.step(launch_, mailbox_, front_->relayed);
  }

  /// Returns false if the launch is aborted first.
  template <class Predicate>
  bool wait_until(Predicate done) {
    if (is_aborted(launch_)) return false;
    if (done()) return true;
    for (Backoff backoff = Backoff::polite(); !watchdog_.expired(launch_, now_ns()); backoff.pause()) {
      serve_host();
      if (done()) return true;
    }
    return false;
  }

  void report(const Status& status) const { store_relaxed(launch_.device->control.health.compute[sm_], status.word()); }

  bool await_dependencies() {
    for (Waits waits : {Waits::to_load(launch_, work_), Waits::to_run(launch_, work_)}) {
      if (wait_until([&] { return waits.met(); })) continue;
      report(waits.status(work_));
      return false;
    }
    if (work_.instruction.has(Instruction::kWholeGrid)) {
      Gate gate(launch_, sm_);
      wait_until([&] { return gate.decided(); });
      if (!gate.settle()) {
        report(status_of(work_, Stall::gate));
        return false;
      }
    }
    // The host must hear of the last command before this thread disappears into a tile.
    return !front_ || wait_until([&] { return front_->herald.has_seen(work_.round); });
  }

  bool run_tiles() {
    const Instruction& instruction = work_.instruction;
    const void* arguments = instruction.argument_bytes <= kStagedArgumentBytes ? work_.staged : work_.arguments;
    const std::uint32_t tiles = instruction.has(Instruction::kWholeGrid) ? 1 : tiles_of(work_);
    const bool claims = instruction.has(Instruction::kWholeBlock) && tiles > instruction.stride;
    report(status_of(work_, Stall::running));
    if (trace_) trace_->begin();
    try {
      std::optional<IndexCheck> check;
      if (check_indices_ && instruction.tile < tiles && !is_built_in(*variants_[instruction.variant].type)) {
        check.emplace(launch_.device->control.health, work_);
      }
      for (std::uint32_t tile = instruction.tile; tile < tiles && !is_aborted(launch_);) {
        variants_[instruction.variant].type->definition.cpu(arguments, {tile, tiles, instruction.iteration});
        note_progress(launch_);
        tile = claims ? claim_tile(launch_, work_, tiles) : tile + instruction.stride;
      }
    } catch (const std::exception& error) {
      return fail(error.what());
    } catch (...) {
      return fail("an exception of unknown type");
    }
    report({});
    if (trace_ && instruction.tile < tiles) record(arguments);
    return !is_aborted(launch_);
  }

  /// There is no loader to count bytes, so the first SM answers for all of the task's constants.
  void record(const void* arguments) {
    trace_->end();
    for (const ViewField& field : variants_[work_.instruction.variant].type->layout.views) {
      const Region region = region_of(field, arguments);
      if (field.access == Access::constant && work_.instruction.tile == 0) trace_->add_bytes(region.end - region.begin);
    }
    trace_->write(launch_, work_);
  }

  bool fail(const char* what) {
    on_exception_(what);
    report(status_of(work_, Stall::exception));
    abort_launch(launch_);
    return false;
  }

  const Launch& launch_;
  std::uint32_t sm_;
  std::span<const Variant> variants_;
  bool check_indices_;
  const std::function<void(const char*)>& on_exception_;
  Clerk clerk_;
  Watchdog watchdog_;
  Command command_{};
  Work work_{};
  Mailbox mailbox_{};
  std::optional<Front> front_;
  std::optional<TrackWriter> trace_;
};

}  // namespace

void run_cpu_sm(const Launch& launch, std::uint32_t sm, std::span<const Variant> variants, bool check_indices,
                const std::function<void(const char*)>& on_exception) {
  CpuSm(launch, sm, variants, check_indices, on_exception).run();
}

}  // namespace everkernel::detail
