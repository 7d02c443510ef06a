#include "runtime/model/safetensors.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "kernels/built_in.hpp"
#include "runtime/model/files.hpp"

namespace everkernel::detail {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little, "Safetensors files are little-endian.");

constexpr std::int64_t kMaxFileBytes = std::int64_t{1} << 48;

std::optional<DataType> known_type(const std::string& dtype) {
  if (dtype == "BF16") return DataType::bf16;
  if (dtype == "F16") return DataType::fp16;
  if (dtype == "F32") return DataType::fp32;
  return std::nullopt;
}

std::string_view header_of(const fs::path& file, std::string_view bytes) {
  std::uint64_t size = 0;
  if (bytes.size() < sizeof size) refuse(file, "the file is cut short before its header. Download it again.");
  std::memcpy(&size, bytes.data(), sizeof size);
  if (size > kMaxJsonBytes) {
    refuse(file, fmt::format("this is no safetensors file, or its header is damaged: it claims {} bytes, and the limit "
                             "is {}. Download it again.",
                             size, kMaxJsonBytes));
  }
  if (size > bytes.size() - sizeof size) refuse(file, "the file is cut short inside its header. Download it again.");
  return bytes.substr(sizeof size, size);
}

// Where the header puts a tensor, from the start of the data.
struct Extent {
  std::size_t begin;
  std::size_t end;
  std::string name;
};

Extent read_extent(const Field& header, const std::string& name) {
  const Field offsets = header[name]["data_offsets"];
  const std::vector<Field> ends = offsets.elements();
  if (ends.size() != 2) offsets.refuse("must be a begin and an end.");
  const std::int64_t begin = ends[0].integer(0, kMaxFileBytes);
  return {static_cast<std::size_t>(begin), static_cast<std::size_t>(ends[1].integer(begin, kMaxFileBytes)), name};
}

// The format has the tensors cover the data exactly, which shows up a download that stopped or was resumed wrongly.
void check_cover(const fs::path& file, std::vector<Extent>& extents, std::size_t data_bytes) {
  std::ranges::sort(extents, {}, [](const Extent& extent) { return std::pair(extent.begin, extent.end); });
  std::size_t covered = 0;
  for (const Extent& extent : extents) {
    if (extent.begin != covered) {
      refuse(file, fmt::format("the header is damaged: tensor {} {}. Download the file again.", quote(extent.name),
                               extent.begin < covered ? "overlaps another" : "starts after a gap"));
    }
    covered = extent.end;
  }
  if (covered != data_bytes) {
    refuse(file, fmt::format("the file is {}: its tensors take {} bytes, and it has {}. Download it again.",
                             covered > data_bytes ? "cut short" : "too long", covered, data_bytes));
  }
}

Tensor read_tensor(const Field& entry, std::string_view bytes, const MappedFile& mapping) {
  const std::string dtype = entry["dtype"].text();
  const std::optional<DataType> type = known_type(dtype);
  Tensor tensor{dtype, type.has_value(), type.value_or(DataType::fp32), {}, bytes, mapping};
  // A double cannot wrap round, and is exact for every count that a file can hold.
  double count = 1;
  for (const Field& size : entry["shape"].elements()) {
    tensor.shape.push_back(size.integer(0, kMaxFileBytes));
    count *= static_cast<double>(tensor.shape.back());
  }
  if (type && count * static_cast<double>(size_of(*type)) != static_cast<double>(bytes.size())) {
    entry["shape"].refuse(fmt::format("the tensor has {} bytes of {}. Download the file again.", bytes.size(), dtype));
  }
  return tensor;
}

Tensors map_one_file(const fs::path& file) {
  const MappedFile mapping = map_file(file);
  const std::string_view header_text = header_of(file, mapping.bytes());
  const std::string_view data = mapping.bytes().substr(sizeof(std::uint64_t) + header_text.size());
  const Field header = Field::parse(file, header_text);

  std::vector<Extent> extents;
  for (const std::string& name : header.keys()) {
    if (name != "__metadata__") extents.push_back(read_extent(header, name));
  }
  check_cover(file, extents, data.size());

  Tensors tensors;
  for (const auto& [begin, end, name] : extents) {
    tensors.emplace(name, read_tensor(header[name], data.substr(begin, end - begin), mapping));
  }
  return tensors;
}

// The name is judged, not where it leads: the Hugging Face cache is made of links that leave their folder.
bool stays_in_folder(const std::string& name) {
  const fs::path path(name);
  return !name.empty() && name.size() < 256 && std::ranges::none_of(name, [](unsigned char c) { return c < ' '; }) &&
         path.is_relative() && std::find(path.begin(), path.end(), "..") == path.end();
}

Tensors map_shards(const fs::path& index) {
  const Field weight_map = Field::read(index)["weight_map"];
  std::map<std::string, Tensors> shards;
  Tensors tensors;
  for (const std::string& name : weight_map.keys()) {
    const std::string shard = weight_map[name].text();
    if (!stays_in_folder(shard)) weight_map[name].refuse("must name a file inside the checkpoint's folder.");
    const fs::path file = index.parent_path() / shard;
    if (!shards.contains(shard)) shards[shard] = map_one_file(file);
    auto tensor = shards[shard].extract(name);
    if (tensor.empty()) {
      refuse(file, fmt::format("it lacks tensor {}, which the index puts here. Download both again.", quote(name)));
    }
    tensors.insert(std::move(tensor));
  }
  return tensors;
}

}  // namespace

Tensors map_tensors(const fs::path& folder) {
  if (is_present(folder / "model.safetensors")) return map_one_file(folder / "model.safetensors");
  if (is_present(folder / "model.safetensors.index.json")) return map_shards(folder / "model.safetensors.index.json");
  if (is_present(folder / "pytorch_model.bin") || is_present(folder / "pytorch_model.bin.index.json")) {
    refuse(folder,
           "the weights are in PyTorch's .bin files, and only safetensors are read. Load the model in transformers "
           "and call save_pretrained to convert it.");
  }
  refuse(folder, "there is neither model.safetensors nor model.safetensors.index.json. Download the weights too.");
}

std::vector<float> to_floats(const Tensor& tensor) {
  std::vector<float> values;
  with_type(tensor.type, [&](auto element) {
    for (std::size_t at = 0; at < tensor.bytes.size(); at += sizeof element) {
      std::memcpy(&element, &tensor.bytes[at], sizeof element);
      values.push_back(static_cast<float>(element));
    }
  });
  return values;
}

}  // namespace everkernel::detail
