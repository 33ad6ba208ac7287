#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "shardgrad/autograd/tensor.h"

namespace shardgrad {
namespace detail {
class SafetensorsReader;
}

using StateDict = std::map<std::string, Tensor>;

/// Writes a safetensors file. It appears whole or not at all, so an older one is never lost.
void save_safetensors(const std::filesystem::path& path, const StateDict& tensors,
                      const std::map<std::string, std::string>& metadata = {});
StateDict load_safetensors(const std::filesystem::path& path);

/// A safetensors file, checked on opening, from which tensors are read one at a time.
class SafetensorsFile {
 public:
  explicit SafetensorsFile(const std::filesystem::path& path);

  std::vector<std::string> keys() const;
  bool contains(const std::string& name) const;
  const Shape& shape(const std::string& name) const;
  Tensor read(const std::string& name) const;
  const std::map<std::string, std::string>& metadata() const;

 private:
  std::shared_ptr<const detail::SafetensorsReader> reader_;
};

}  // namespace shardgrad
