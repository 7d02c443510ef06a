// Line: sequences in an order, which they join and leave without an allocation.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <tuple>
#include <utility>

namespace everkernel::detail {

struct Sequence;

/// The higher priority comes first, then the fewer rows, then the lower number.
struct LineOrder {
  bool operator<(const LineOrder& other) const {
    return std::tie(other.priority, rows, number) < std::tie(priority, other.rows, other.number);
  }

  int priority = 0;
  int rows = 0;
  std::uint64_t number = 0;  ///< No two in a line have the same.
};

using Line = std::map<LineOrder, std::shared_ptr<Sequence>>;

/// A sequence's place in one Line at a time. Keep the sequence alive across `join` and `leave`.
class LinePlace {
 public:
  LinePlace() {
    Line source{{LineOrder{}, nullptr}};
    node_ = source.extract(source.begin());
  }

  /// It must stand in a line.
  [[nodiscard]] const LineOrder& order() const { return entry_->first; }

  /// Leaves its line first.
  void join(Line& line, LineOrder order, std::shared_ptr<Sequence> sequence) {
    leave();
    node_.key() = order;
    node_.mapped() = std::move(sequence);
    line_ = &line;
    entry_ = line.insert(std::exchange(node_, {})).position;
  }

  void leave() {
    if (line_ == nullptr) return;
    node_ = std::exchange(line_, nullptr)->extract(entry_);
    node_.mapped().reset();
  }

 private:
  Line::node_type node_;  // While it stands in none.
  Line* line_ = nullptr;
  Line::iterator entry_{};
};

}  // namespace everkernel::detail
