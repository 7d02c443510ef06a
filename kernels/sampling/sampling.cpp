#include <everkernel/sampling.hpp>

#include <fmt/core.h>

#include "kernels/built_in.hpp"
#include "kernels/sampling/cpu.hpp"
#include "kernels/sampling/rules.hpp"
#include "kernels/sampling/scratch.hpp"

namespace everkernel {
namespace {

static_assert(kMaxVocabulary == 1 << detail::sampling::kTokenBits);

constexpr auto kRefuse = [](bool holds, std::string_view name, auto value, std::string_view range) {
  if (!holds) throw InvalidArgument(fmt::format("{} is {}, but must be {}.", name, value, range));
};

/// The first `count` elements, so that the task depends on no more memory than it uses.
template <class T>
Span<T> take(std::string_view what, Span<T> span, std::size_t count) {
  detail::require_bytes(what, span, count * sizeof(T), alignof(T));
  return span.slice(0, count);
}

template <class T>
Span<T> take_table(std::string_view what, Span<T> table, std::size_t slot_size) {
  if (table.size() % slot_size != 0) {
    throw InvalidArgument(
        fmt::format("{} has {} elements, but needs {} for each slot.", what, table.size(), slot_size));
  }
  return take(what, table, table.size());
}

}  // namespace

void validate(const SamplingParameters& parameters) { detail::sampling::check_each(parameters, kRefuse); }

void validate(const SamplingRow& row, int vocabulary) { detail::sampling::check_each(row, vocabulary, kRefuse); }

std::string_view describe(SamplingError error) {
  switch (error) {
    case SamplingError::none: return "Sampling succeeded.";
    case SamplingError::not_finite:
      return "A logit is NaN or +infinity. Check the weights, the input embeddings, the bias and the penalties.";
    case SamplingError::nothing_allowed:
      return "No token is allowed: each is masked or has a logit of -infinity. Allow at least one.";
    case SamplingError::bad_row:
      return "A field of the SamplingRow is out of range, which validate() names, or a table lacks the row's slot.";
  }
  return "This is no SamplingError; the result was probably never written.";
}

std::size_t sampling_scratch_bytes() {
  return detail::sampling::kMaxSamplingRows * sizeof(detail::sampling::RowScratch);
}

detail::SamplingArguments detail::sampling_arguments(const Sampling& description) {
  require_range("Sampling::rows", description.rows, 1, sampling::kMaxSamplingRows);
  require_range("Sampling::vocabulary", description.vocabulary, 1, kMaxVocabulary);
  require_bytes("Sampling::scratch", description.scratch, sampling_scratch_bytes(), alignof(sampling::RowScratch));
  const std::size_t rows = description.rows;
  const std::size_t vocabulary = description.vocabulary;
  const std::size_t copies = description.results_copy.empty() ? 0 : rows;
  return {.logits = take("Sampling::logits", description.logits, rows * vocabulary),
          .requests = take("Sampling::requests", description.requests, rows),
          .results = take("Sampling::results", description.results, rows),
          .results_copy = take("Sampling::results_copy", description.results_copy, copies),
          .scratch = description.scratch.slice(0, sampling_scratch_bytes()),
          .counts = take_table("Sampling::counts", description.counts, vocabulary),
          .bias = take_table("Sampling::bias", description.bias, vocabulary),
          .masks = take_table("Sampling::masks", description.masks, mask_words(description.vocabulary)),
          .rows = description.rows,
          .vocabulary = description.vocabulary};
}

TaskType<detail::SamplingArguments> detail::sampling_type() {
  return built_in<SamplingArguments>("kernels/sampling/sampling.cuh",
                                     {.name = "SampleTokens", .scope = Scope::streaming, .cpu = sampling::run_on_cpu});
}

Task sample(const Sampling& description) { return detail::sampling_type()(detail::sampling_arguments(description)); }

}  // namespace everkernel
