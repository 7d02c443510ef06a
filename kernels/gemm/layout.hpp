// The host's way to a packed matrix: checks one that a caller gave, and finds its format's type.
#pragma once

#include <everkernel/gemm.hpp>

#include <string_view>

#include "kernels/gemm/packed_layout.hpp"

namespace everkernel::detail {

/// Throws InvalidArgument if the matrix is malformed.
PackedLayout layout_of(const PackedMatrix& matrix);

/// Throws InvalidArgument, naming `what`, unless `kind` has a format.
FormatSizes require_format(std::string_view what, Quantization kind);

template <class Visit, class... Formats>
void visit_format(Quantization kind, Visit visit, FormatList<Formats...> /*list*/) {
  const auto is_visited = [&]<class Format>(Format format) {
    if (kind == Format::kKind) visit(format);
    return kind == Format::kKind;
  };
  if (!(is_visited(Formats{}) || ...)) require_format("Quantization", kind);
}

/// Calls `visit` with a value of the format's type. Throws InvalidArgument if there is none.
template <class Visit>
void visit_format(Quantization kind, Visit visit) {
  visit_format(kind, visit, WeightFormats{});
}

/// One weight of a packed matrix whose type is T, exactly.
template <class T>
float weight_at(const PackedLayout& layout, const void* packed, int row, int column) {
  const auto* bytes = static_cast<const std::uint8_t*>(packed);
  float weight = 0;
  visit_format(layout.quantization, [&]<class Format>(Format) {
    weight = Format::template weight<T>(bytes, layout.index<Format>(row, column),
                                        bytes + layout.scale_offset<Format>(row, column),
                                        bytes + layout.zero_offset<Format>(row, column));
  });
  return weight;
}

/// The same for a compressed one.
Bf16 compressed_weight_at(const PackedLayout& layout, const void* compressed, int row, int column);

}  // namespace everkernel::detail
