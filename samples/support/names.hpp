// The words that --device, --dtype, --kv-dtype, --quantize and --compress take.
#pragma once

#include <everkernel/model.hpp>

#include <map>
#include <optional>
#include <string>
#include <vector>

inline const std::map<std::string, everkernel::Device> kDevices{
    {"auto", everkernel::Device::automatic}, {"gpu", everkernel::Device::gpu}, {"cpu", everkernel::Device::cpu}};

inline const std::map<std::string, std::optional<everkernel::DataType>> kDtypes{
    {"auto", std::nullopt}, {"bf16", everkernel::DataType::bf16}, {"fp16", everkernel::DataType::fp16}};

inline const std::map<std::string, everkernel::KvType> kKvTypes{{"auto", everkernel::KvType::same},
                                                                {"bf16", everkernel::KvType::bf16},
                                                                {"fp16", everkernel::KvType::fp16},
                                                                {"fp8", everkernel::KvType::fp8},
                                                                {"int8", everkernel::KvType::int8}};

inline const std::map<std::string, everkernel::Compression> kCompressions{{"auto", everkernel::Compression::automatic},
                                                                          {"off", everkernel::Compression::off},
                                                                          {"always", everkernel::Compression::always}};

/// In the order of everkernel::Quantization.
inline const std::vector<std::string> kQuantizations = everkernel::quantization_names();

inline std::string name_of(everkernel::Quantization kind) { return kQuantizations.at(static_cast<std::size_t>(kind)); }
