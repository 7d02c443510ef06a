#include "runtime/checkpoint/safetensors.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "runtime/checkpoint/files.hpp"

namespace everkernel::detail {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little, "Safetensors files are little-endian.");

constexpr std::int64_t kMaxFileBytes = std::int64_t{1} << 48;

// Zero for a type that no model here can use.
int element_bytes(std::string_view dtype) {
  if (dtype == "I64") return 8;
  if (dtype == "F32" || dtype == "I32") return 4;
  if (dtype == "BF16" || dtype == "F16") return 2;
  return dtype == "F8_E4M3" || dtype == "F8_E8M0" || dtype == "I8" || dtype == "U8" ? 1 : 0;
}

std::string_view header_of(const fs::path& file, std::string_view bytes) {
  std::uint64_t size = 0;
  if (bytes.size() < sizeof size) refuse(file, "the file is cut short before its header. Download it again.");
  std::memcpy(&size, bytes.data(), sizeof size);
  if (size > kMaxJsonBytes) {
    if (bytes.starts_with("GGUF")) refuse(file, kGgufAdvice);
    // torch.save writes a zip archive, and once wrote a bare pickle.
    if (bytes.starts_with("PK\3\4") || bytes.starts_with("\x80\2")) refuse(file, kPickleAdvice);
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

Tensor read_tensor(const Field& entry, std::string_view bytes) {
  Tensor tensor{entry["dtype"].text(), {}, bytes};
  // A double cannot wrap round, and is exact for every count that a file can hold.
  double needed = element_bytes(tensor.dtype);
  for (const Field& size : entry["shape"].elements()) {
    tensor.shape.push_back(size.integer(0, kMaxFileBytes));
    needed *= static_cast<double>(tensor.shape.back());
  }
  if (element_bytes(tensor.dtype) != 0 && needed != static_cast<double>(bytes.size())) {
    entry["shape"].refuse(
        fmt::format("the tensor has {} bytes of {}. Download the file again.", bytes.size(), tensor.dtype));
  }
  return tensor;
}

}  // namespace

std::optional<DataType> Tensor::type() const {
  if (dtype == "BF16") return DataType::bf16;
  if (dtype == "F16") return DataType::fp16;
  if (dtype == "F32") return DataType::fp32;
  return std::nullopt;
}

Tensors parse_safetensors(const fs::path& file, std::string_view bytes) {
  const std::string_view header_text = header_of(file, bytes);
  const std::string_view data = bytes.substr(sizeof(std::uint64_t) + header_text.size());
  const Field header = Field::parse(file, header_text);

  std::vector<Extent> extents;
  for (const std::string& name : header.keys()) {
    if (name != "__metadata__") extents.push_back(read_extent(header, name));
  }
  check_cover(file, extents, data.size());

  Tensors tensors;
  for (const auto& [begin, end, name] : extents) {
    tensors.emplace(name, read_tensor(header[name], data.substr(begin, end - begin)));
  }
  return tensors;
}

bool stays_in_folder(const std::string& name) {
  const fs::path path(name);
  return !name.empty() && name.size() < 256 && std::ranges::none_of(name, [](unsigned char c) { return c < ' '; }) &&
         path.is_relative() && std::find(path.begin(), path.end(), "..") == path.end();
}

std::map<std::string, std::vector<std::string>> parse_index(const fs::path& file, std::string_view text) {
  const Field weight_map = Field::parse(file, text)["weight_map"];
  std::map<std::string, std::vector<std::string>> shards;
  for (const std::string& tensor : weight_map.keys()) {
    const std::string shard = weight_map[tensor].text();
    if (!stays_in_folder(shard)) weight_map[tensor].refuse("must name a file inside the checkpoint's folder.");
    shards[fs::path(shard).lexically_normal().string()].push_back(tensor);
  }
  return shards;
}

}  // namespace everkernel::detail
