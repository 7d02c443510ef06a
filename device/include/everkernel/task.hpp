// The host's half of the task contract: task types and tasks. docs/tasks.md describes the device's half.
#pragma once

#include <everkernel/error.hpp>
#include <everkernel/fingerprint.hpp>
#include <everkernel/tile.hpp>
#include <everkernel/view.hpp>

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <new>
#include <span>
#include <string>
#include <type_traits>
#include <typeinfo>
#include <vector>

namespace everkernel {

/// Which threads enter a task.
enum class Scope : std::uint8_t {
  block,      ///< All kBlockThreads of a block.
  grid,       ///< All threads of all blocks together, one tile each.
  streaming,  ///< kStreamingThreads of an SM, fed by the loader.
};

/// Everything about a task type whose argument struct is `Arguments`.
template <class Arguments>
struct TypeDefinition {
  /// The struct, or struct template, in the device source that has the `run` function.
  std::string name{};
  /// The device source, as a file or as text. Give one of the two; it is read at registration.
  std::filesystem::path file{};
  std::string source{};
  Scope scope = Scope::block;
  /// Template arguments for `name`, each a C++ type or constant: {"float", "4"}.
  std::vector<std::string> parameters{};
  std::map<std::string, std::string> defines{};
  std::vector<std::filesystem::path> include_folders{};
  /// How many tiles a task has, 0 to 2^31. A grid task always has the default: one per SM, or one per block if the type
  /// sets `blocks_per_sm` or uses its Tile only through `share`.
  std::function<std::size_t(const Arguments& arguments, int sms)> tiles{};
  /// Runs one tile on the CPU executor. For a grid task it is called once, as the only tile.
  std::function<void(const Arguments& arguments, Tile tile)> cpu{};
  /// Types with the same identity are one type. For functions that define theirs anew at each call; else leave empty.
  std::string identity{};
  /// The source's calls of `expf`, `sinf`, `sqrtf` and their kin are approximate, as with nvcc's `--use_fast_math`.
  bool fast_math = false;
  /// Allows up to so many blocks on each SM, and a default tile for each. With 0, what the compiler finds decides.
  int blocks_per_sm = 0;
  /// NVRTC's options for a block or grid type alone: {"--use_fast_math", "--fmad=false"}. docs/tasks.md lists them.
  std::vector<std::string> compiler_options{};
};

namespace detail {

struct ViewField {
  std::size_t offset;
  Access access;
  std::size_t alignment = 1;  ///< Of its elements; 0 if only the device's compiler can tell.
};

struct NamedField {
  std::string name;  ///< As in `inner.taps[2]`.
  std::size_t offset;
  std::uint64_t kind;
};

struct ArgumentLayout {
  const std::type_info* type;
  std::size_t bytes;
  std::uint64_t fingerprint;
  std::vector<ViewField> views;
  std::vector<NamedField> fields{};  ///< Of a struct that C or Python describes; the device's must have the same.
  std::string declaration{};         ///< Device source that declares it as `Arguments`, for a type that does not.
};

/// A TypeDefinition whose functions take the arguments by address.
struct TypeRecord {
  TypeDefinition<const void*> definition;
  ArgumentLayout layout;
};

/// Where a default-constructed argument struct has its views. `alignments` is the result of `with_alignments`.
std::vector<ViewField> find_views(std::span<const std::byte> defaults, const void* alignments);

/// Throws InvalidArgument if the definition is malformed.
std::shared_ptr<const TypeRecord> make_record(TypeRecord record);

template <class Arguments>
ArgumentLayout layout_of() {
  static_assert(std::is_trivially_copyable_v<Arguments>, "A task's arguments are copied to the device byte by byte.");
  static_assert(sizeof(Arguments) <= kMaxArgumentBytes, "A task's arguments take at most 4 KiB.");
  static_assert(alignof(Arguments) <= 16, "A task's arguments are aligned to at most 16 bytes.");
  // Static storage gives the padding a value too.
  static constexpr Arguments kDefaults{};
  static constexpr Arguments kAlignments = with_alignments<Arguments>();
  constexpr std::uint64_t kFingerprint = fingerprint<Arguments>();
  return {&typeid(Arguments), sizeof(Arguments), kFingerprint,
          find_views(std::as_bytes(std::span(&kDefaults, 1)), &kAlignments)};
}

template <class Arguments>
std::shared_ptr<const TypeRecord> make_record(TypeDefinition<Arguments> from) {
  TypeDefinition<const void*> to{.name = std::move(from.name),
                                 .file = std::move(from.file),
                                 .source = std::move(from.source),
                                 .scope = from.scope,
                                 .parameters = std::move(from.parameters),
                                 .defines = std::move(from.defines),
                                 .include_folders = std::move(from.include_folders),
                                 .identity = std::move(from.identity),
                                 .fast_math = from.fast_math,
                                 .blocks_per_sm = from.blocks_per_sm,
                                 .compiler_options = std::move(from.compiler_options)};
  const auto by_address = [](auto function) {
    return [function = std::move(function)](const void* at, auto more) {
      return function(*static_cast<const Arguments*>(at), more);
    };
  };
  if (from.tiles) to.tiles = by_address(std::move(from.tiles));
  if (from.cpu) to.cpu = by_address(std::move(from.cpu));
  return make_record(TypeRecord{std::move(to), layout_of<Arguments>()});
}

/// The library's way into the private parts of its public classes.
struct Private;

}  // namespace detail

/// One use of a task type, with a copy of its arguments. It does not keep their buffers alive.
class Task {
 private:
  template <class Arguments>
  friend class TaskType;
  friend struct detail::Private;

  Task(std::shared_ptr<const detail::TypeRecord> type, std::span<const std::byte> arguments)
      : type_(std::move(type)), arguments_(arguments.begin(), arguments.end()) {}

  std::shared_ptr<const detail::TypeRecord> type_;
  std::vector<std::byte> arguments_;
};

/// A handle to a task type. Runtime::add_type makes one and compiles it at once; one made directly is compiled by the
/// first Runtime::compile or Runtime::prepare that meets it.
template <class Arguments>
class TaskType {
 public:
  /// Throws InvalidArgument if the definition is malformed.
  explicit TaskType(TypeDefinition<Arguments> definition) : record_(detail::make_record(std::move(definition))) {}

  Task operator()(const Arguments& arguments) const { return {record_, std::as_bytes(std::span(&arguments, 1))}; }

 private:
  friend class Runtime;
  std::shared_ptr<const detail::TypeRecord> record_;
};

}  // namespace everkernel
