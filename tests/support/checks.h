#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <shardgrad/shardgrad.h>

#include <filesystem>
#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>

namespace sg = shardgrad;

namespace support {

/// Two runs that both went wrong agree on NaN, so a test that expects one must say so.
enum class Nan : std::uint8_t { fails, matches_nan };

/// Equal shapes, and |actual - expected| <= tolerance (1 + |expected|) everywhere.
testing::AssertionResult close(const sg::Tensor& actual, const sg::Tensor& expected,
                               double tolerance = 1e-5, Nan nan = Nan::fails);
/// Equal dtypes, shapes and values.
testing::AssertionResult identical(const sg::Tensor& actual, const sg::Tensor& expected,
                                   Nan nan = Nan::fails);
/// `action` throws an `sg::Error` whose message has all of `parts`.
testing::AssertionResult fails_with(const std::function<void()>& action,
                                    std::initializer_list<std::string_view> parts);

/// `name` beside the running test program if it is there, as in a packed copy, or else `otherwise`.
std::filesystem::path nearby_or(const std::string& name, const std::filesystem::path& otherwise);
/// A committed file under tests/fixtures.
std::filesystem::path fixture(const std::string& name);
std::string read_file(const std::filesystem::path& path);
void write_file(const std::filesystem::path& path, std::string_view contents);

/// A fresh folder, removed with all that it holds.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

}  // namespace support
