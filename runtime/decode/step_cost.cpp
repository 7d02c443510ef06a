#include "runtime/decode/step_cost.hpp"

#include <algorithm>
#include <cmath>

namespace everkernel::detail {
namespace {

/// The pairs of a row and a head in one query tile.
constexpr int kNarrowTileQueries = 8;
constexpr int kWideTileQueries = 128;
/// A wide product works on whole tiles of so many rows.
constexpr int kCostedRowTile = 64;

/// What one SM achieves in a step.
struct SmRates {
  double flops;
  double bytes;  ///< From the device's memory, while all others read too.
  /// The seconds that a layer's chain of dependent tasks takes, however little they have to do.
  double narrow_layer = 28e-6;
  double wide_layer = 50e-6;
};

/// Fitted to measurements on an H100.
constexpr SmRates kHopperRates{4.36e12, 23.8e9};
/// On that card, the seconds that an SM takes for a wide query tile and a key, and for a row's activations in a layer.
constexpr double kHopperTileKey = 15e-9;
constexpr double kHopperRowTraffic = 3.3e-6;
/// An SM holds so much of a layer's recurrent state, and its instructions take about so long for each row.
constexpr double kSmStateBytes = 65536;
constexpr double kHopperRecurrentRow = 0.3e-6;

/// The others are scaled from it by their data sheets.
SmRates sm_rates(const DeviceInfo& device) {
  if (device.kind != Device::gpu) return {5e10, 5e9, 10e-6, 10e-6};
  if (device.architecture == 80) return {1.7e12, 15e9};
  if (device.architecture >= 90 && device.architecture < 110) return kHopperRates;
  return {0.9e12, 8e9};
}

double query_tiles(int queries, int tile) { return std::ceil(static_cast<double>(queries) / tile); }

}  // namespace

StepCost::StepCost(const ModelInfo& model, const DeviceInfo& device)
    : sms_(std::max(device.sms, 1)), kv_heads_(std::max(model.kv_heads, 1)), group_(model.heads / kv_heads_) {
  for (const int window : model.windows) {
    ++(window > 0 ? window_layers_ : global_layers_);
    window_ = std::max(window_, window);
  }
  const SmRates sm = sm_rates(device);
  const double flops = sm.flops * sms_;
  const double bytes = sm.bytes * sms_;
  const double head = static_cast<double>(model.vocabulary) * model.hidden;
  const double slowness = kHopperRates.flops / sm.flops;

  narrow_latency_ = model.layers * sm.narrow_layer;
  wide_latency_ = model.layers * sm.wide_layer;
  weights_ = static_cast<double>(model.step_weight_bytes) / bytes;
  const auto parameters = static_cast<double>(model.parameters);
  chosen_share_ = static_cast<double>(model.expert_choices) / std::max(model.experts, 1);
  const double unchosen = static_cast<double>(model.expert_parameters) * (1 - chosen_share_);
  other_experts_ = static_cast<double>(model.weight_bytes) * unchosen / std::max(parameters, 1.0) / bytes;
  row_products_ = 2 * std::max(parameters - unchosen - head, 0.0) / flops;
  row_traffic_ = model.layers * kHopperRowTraffic / sms_;
  scored_row_ = 2 * head / flops + 4 * sizeof(float) * model.vocabulary / bytes;
  narrow_key_ = static_cast<double>(model.kv_bytes_per_token) / std::max(global_layers_ + window_layers_, 1) / bytes;
  wide_key_ = kHopperTileKey * slowness;
  const auto state_bytes = static_cast<double>(model.state_bytes);
  const int recurrent_layers = std::max(model.layers - global_layers_ - window_layers_, 1);
  state_ = 2 * state_bytes / bytes;
  recurrent_row_ = std::min<double>(state_bytes / kSmStateBytes, recurrent_layers) * kHopperRecurrentRow * slowness;
}

double StepCost::keys_at(double position) const {
  return global_layers_ * position + window_layers_ * std::min<double>(position, window_);
}

// As if each row chose its experts at random.
double StepCost::weights_for(int rows) const {
  return weights_ + other_experts_ * (1 - std::pow(1 - chosen_share_, std::max(rows - 1, 0)));
}

StepLoad StepCost::with(StepLoad load, int position, int rows, int scored_rows) const {
  if (rows == 0) return load;
  const double mean_keys = keys_at(position + rows / 2.0);
  load.rows += rows;
  load.scored_rows += scored_rows;
  ++load.ranges;
  load.most_rows = std::max(load.most_rows, rows);
  load.most_keys = std::max(load.most_keys, keys_at(position + rows));
  load.narrow_keys += query_tiles(rows * group_, kNarrowTileQueries) * mean_keys;
  load.wide_keys += query_tiles(rows * group_, kWideTileQueries) * kv_heads_ * mean_keys;
  return load;
}

double StepCost::seconds(const StepLoad& load) const {
  const bool is_narrow = load.rows <= kMaxRows;
  const int rows = is_narrow ? load.rows : (load.rows + kCostedRowTile - 1) / kCostedRowTile * kCostedRowTile;
  // Reading the weights and multiplying overlap, but not fully where they take about as long.
  const double products = std::hypot(weights_for(load.rows), rows * row_products_) + load.scored_rows * scored_row_;
  const double states = load.ranges * state_ + load.most_rows * recurrent_row_;
  if (is_narrow) return narrow_latency_ + products + states + load.narrow_keys * narrow_key_;
  // A wide step does not split a context among SMs, so a few rows of a long one take as long as many.
  return wide_latency_ + products + states + rows * row_traffic_ +
         std::max(load.most_keys, load.wide_keys / sms_) * wide_key_;
}

}  // namespace everkernel::detail
