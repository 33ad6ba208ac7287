#include "support/checks.h"

#include <cmath>
#include <cstdlib>
#include <fstream>
#include <sstream>

namespace support {

using testing::AssertionFailure;
using testing::AssertionResult;
using testing::AssertionSuccess;

AssertionResult close(const sg::Tensor& actual, const sg::Tensor& expected, double tolerance,
                      Nan nan) {
  if (!actual.defined() || !expected.defined())
    return AssertionFailure() << "a tensor is undefined";
  if (actual.shape() != expected.shape()) {
    return AssertionFailure() << "shape " << actual.shape() << ", expected " << expected.shape();
  }
  const std::vector<double> got = actual.to_vector<double>();
  const std::vector<double> wanted = expected.to_vector<double>();
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (got[i] == wanted[i]) continue;
    if (nan == Nan::matches_nan && std::isnan(got[i]) && std::isnan(wanted[i])) continue;
    if (std::isfinite(wanted[i]) &&
        std::abs(got[i] - wanted[i]) <= tolerance * (1 + std::abs(wanted[i])))
      continue;
    return AssertionFailure() << "element " << i << " is " << got[i] << ", expected " << wanted[i]
                              << "\n"
                              << actual << "\n"
                              << expected;
  }
  return AssertionSuccess();
}

AssertionResult identical(const sg::Tensor& actual, const sg::Tensor& expected, Nan nan) {
  const AssertionResult values = close(actual, expected, 0, nan);
  if (!values) return values;
  if (actual.dtype() != expected.dtype()) {
    return AssertionFailure() << "dtype " << actual.dtype() << ", expected " << expected.dtype();
  }
  // Doubles cannot tell large integers apart.
  if (actual.dtype() == sg::int64 &&
      actual.to_vector<std::int64_t>() != expected.to_vector<std::int64_t>()) {
    return AssertionFailure() << actual << ", expected " << expected;
  }
  return AssertionSuccess();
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
