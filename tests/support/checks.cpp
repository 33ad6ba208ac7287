#include "support/checks.h"

#include <shardgrad/testing/close.h>

#include <cstdlib>
#include <fstream>
#include <sstream>

namespace support {

using testing::AssertionFailure;
using testing::AssertionResult;
using testing::AssertionSuccess;

static AssertionResult compare(const sg::Tensor& actual, const sg::Tensor& expected,
                               const sg::testing::CloseOptions& options) {
  const std::string fault = sg::testing::mismatch(actual, expected, options);
  return fault.empty() ? AssertionSuccess() : AssertionFailure() << fault;
}

AssertionResult close(const sg::Tensor& actual, const sg::Tensor& expected, double tolerance,
                      Nan nan) {
  return compare(actual, expected,
                 {.rtol = tolerance,
                  .atol = tolerance,
                  .equal_nan = nan == Nan::matches_nan,
                  .check_dtype = false});
}

AssertionResult identical(const sg::Tensor& actual, const sg::Tensor& expected, Nan nan) {
  return compare(actual, expected, {.rtol = 0, .atol = 0, .equal_nan = nan == Nan::matches_nan});
}

AssertionResult fails_with(const std::function<void()>& action,
                           std::initializer_list<std::string_view> parts) {
  try {
    action();
  } catch (const sg::Error& error) {
    const std::string_view message = error.what();
    for (const std::string_view part : parts) {
      if (message.find(part) == std::string_view::npos)
        return AssertionFailure() << "'" << part << "' is not in: " << message;
    }
    return AssertionSuccess();
  }
  return AssertionFailure() << "nothing was thrown";
}

std::filesystem::path nearby_or(const std::string& name, const std::filesystem::path& otherwise) {
  const auto nearby = std::filesystem::read_symlink("/proc/self/exe").parent_path() / name;
  return std::filesystem::exists(nearby) ? nearby : otherwise;
}

std::filesystem::path fixture(const std::string& name) {
  return nearby_or("fixtures", SHARDGRAD_SOURCE_DIR "/tests/fixtures") / name;
}

std::string read_file(const std::filesystem::path& path) {
  std::ostringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  return contents.str();
}

void write_file(const std::filesystem::path& path, std::string_view contents) {
  std::ofstream(path, std::ios::binary) << contents;
}

TemporaryFolder::TemporaryFolder() {
  std::string name = std::filesystem::temp_directory_path() / "shardgrad-test-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot create " + name);
  path_ = name;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace support
