// The files that samples write.
#pragma once

#include <everkernel/error.hpp>

#include <fmt/core.h>

#include <cerrno>
#include <cstring>
#include <fstream>
#include <span>
#include <string>
#include <utility>

inline void require_written(const std::ostream& file, const std::string& path, const char* what) {
  if (file) return;
  throw everkernel::InvalidArgument(fmt::format("Cannot write the {} to {}: {}.", what, path, std::strerror(errno)));
}

/// For --dump-logits: rows of float32. With an empty path it writes nothing.
class LogitsFile {
 public:
  explicit LogitsFile(std::string path) : path_(std::move(path)) {
    if (path_.empty()) return;
    file_.open(path_, std::ios::binary);
    require_written(file_, path_, "logits");
  }

  void write(std::span<const float> logits) {
    if (path_.empty()) return;
    file_.write(reinterpret_cast<const char*>(logits.data()), static_cast<std::streamsize>(logits.size_bytes()));
    require_written(file_.flush(), path_, "logits");
  }

 private:
  std::string path_;
  std::ofstream file_;
};
