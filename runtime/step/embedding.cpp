// The lookup of the rows' tokens in a block's own table, as a node.
#include "kernels/embedding/embedding.hpp"

#include <cmath>
#include <cstdint>
#include <vector>

#include "kernels/built_in.hpp"
#include "runtime/step/recording.hpp"

namespace everkernel::detail {

family::Value record_embedding(Recording& recording, family::Matrix table, float scale, int fallback) {
  const DeclaredMatrix& declared = recording.declared(table);
  require_rule(declared.role == MatrixRole::table, "The matrix of embed must come from Declarations::table.");
  require_rule(std::isfinite(scale), "The scale of embed must be finite.");
  require_range("The fallback of embed", fallback, 0, declared.rows - 1);
  const int rows = recording.step().rows;
  const auto tasks = [=, weights = recording.placed(table).members.front(),
                      given = recording.step().tokens](const NodeOperands& on) {
    const auto tokens = exactly("ForwardStep::tokens", given, rows, alignof(std::int32_t));
    const auto ids = on.outputs[1].data.as<std::int32_t>();
    return std::vector{known_tokens({tokens, ids, weights.rows, fallback}),
                       embedding(weights, ids, on.outputs[0].data.as<float>(), scale)};
  };
  const family::Value output = recording.new_value(rows, declared.columns, DataType::fp32);
  const family::Value ids = recording.new_value(rows, 1, DataType::fp32);
  recording.add({.inputs = {}, .outputs = {{output.index}, {ids.index}}, .tasks = tasks, .only_writes_outputs = true});
  return output;
}

}  // namespace everkernel::detail
