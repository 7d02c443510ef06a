#include "runtime/model/compression.hpp"

#include <everkernel/owned_matrix.hpp>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <utility>
#include <vector>

#include "kernels/built_in.hpp"
#include "kernels/gemm/compress.hpp"
#include "runtime/step/arena.hpp"

namespace everkernel {
namespace detail {
namespace {

/// What becomes of one matrix.
struct MatrixMove {
  PackedMatrix* matrix;
  std::size_t first_part;  ///< Among those of all matrices.
  std::size_t parts;
  std::size_t records = 0;
  bool gains = false;
  std::size_t offset = 0;  ///< In the new memory.
};

std::vector<MatrixMove> list_moves(std::span<const MatrixStack> stacks, int sms) {
  std::vector<MatrixMove> moves;
  std::size_t parts = 0;
  for (const MatrixStack& stack : stacks) {
    for (PackedMatrix& member : stack) {
      moves.push_back({&member, parts, compression_parts(member, sms)});
      parts += moves.back().parts;
    }
  }
  return moves;
}

/// Leaves the number of each part's first record in `firsts`.
void find_records(Runtime& runtime, std::span<MatrixMove> moves, Span<std::uint32_t> firsts) {
  for (const MatrixMove& move : moves) {
    runtime.submit(count_records(*move.matrix, firsts.slice(move.first_part, move.parts)));
  }
  std::vector<std::uint32_t> counts = runtime.download(firsts);
  for (MatrixMove& move : moves) {
    for (std::uint32_t& count : std::span(counts).subspan(move.first_part, move.parts)) {
      move.records += std::exchange(count, move.records);
    }
  }
  runtime.upload(firsts, counts);
}

/// Returns the size of the new memory.
std::size_t place_moves(std::span<const MatrixStack> stacks, std::span<MatrixMove> moves) {
  Arena arena({});
  for (const MatrixStack& stack : stacks) {
    const std::span<MatrixMove> members = moves.first(stack.size());
    moves = moves.subspan(stack.size());
    const std::size_t records = std::ranges::max_element(members, {}, &MatrixMove::records)->records;
    const bool gains = records <= most_records(stack.front());
    for (MatrixMove& member : members) {
      member.gains = gains;
      member.offset = arena.used();
      arena.take(gains ? compressed_bytes(stack.front(), records) : packed_bytes(stack.front()));
    }
  }
  return arena.used();
}

}  // namespace

Buffer<std::byte> compress_stacks(Runtime& runtime, std::span<const MatrixStack> stacks, const Buffer<std::byte>& plain,
                                  std::size_t room) {
  std::vector<MatrixMove> moves = list_moves(stacks, runtime.device().sms);
  const auto firsts = runtime.allocate<std::uint32_t>(moves.back().first_part + moves.back().parts);
  find_records(runtime, moves, firsts);
  const std::size_t bytes = place_moves(stacks, moves);
  for (const MatrixMove& move : moves) move.matrix->storage = Storage::kept_plain;
  if (bytes > room || std::ranges::none_of(moves, &MatrixMove::gains)) return plain;

  Buffer<std::byte> memory;
  try {
    memory = runtime.allocate<std::byte>(bytes);
  } catch (const OutOfMemory&) {
    return plain;
  }
  std::vector<Ticket> writes;
  for (const MatrixMove& move : moves) {
    PackedMatrix& matrix = *move.matrix;
    const Span<void> to =
        memory.slice(move.offset, move.gains ? compressed_bytes(matrix, move.records) : packed_bytes(matrix));
    if (move.gains) {
      writes.push_back(runtime.submit(write_compressed(matrix, firsts.slice(move.first_part, move.parts), to)));
      matrix.storage = Storage::compressed;
    } else {
      runtime.copy(to, matrix.data);
    }
    matrix.data = to;
  }
  for (const Ticket& write : writes) write.wait();
  return memory;
}

}  // namespace detail

OwnedMatrix pack(Runtime runtime, const PackedMatrix& shape, const Numbers<const void>& source, Compression compress) {
  const bool compresses = detail::is_compressed_by(compress, shape.type, shape.quantization);
  const std::size_t bytes = packed_bytes(shape);
  detail::require_bytes("The source of pack", source.data, size_of(source.type) * shape.rows * shape.columns, 1);
  OwnedMatrix owned{shape, runtime.allocate<std::byte>(bytes)};
  owned.matrix.data = owned.memory;
  owned.matrix.storage = Storage::plain;

  std::vector<Task> tasks{pack(owned.matrix, source)};
  if (compresses) tasks.push_back(detail::count_records(owned.matrix, {}));
  runtime.prepare(tasks);
  runtime.submit(tasks.front()).wait();
  if (compresses) {
    const detail::MatrixStack stack(&owned.matrix, 1);
    owned.memory = detail::compress_stacks(runtime, {&stack, 1}, owned.memory, std::numeric_limits<std::size_t>::max());
  }
  return owned;
}

}  // namespace everkernel
