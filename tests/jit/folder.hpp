// Temporary files and environment variables for one test.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <random>

#include "jit/os/system.hpp"

namespace everkernel::test {

/// A temporary folder that goes when this does.
class Folder {
 public:
  Folder() { std::filesystem::create_directories(path); }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() { std::filesystem::remove_all(path); }

  std::filesystem::path write(const std::string& name, std::string_view text) const {
    EXPECT_TRUE(detail::publish_file(path / name, text));
    return path / name;
  }

  const std::filesystem::path path =
      std::filesystem::canonical(::testing::TempDir()) / ("everkernel-" + std::to_string(std::random_device{}()));
};

class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value) : name_(name), before_(detail::environment(name)) {
    setenv(name, value.c_str(), 1);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { before_ ? setenv(name_, before_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> before_;
};

}  // namespace everkernel::test
