#pragma once

#include <filesystem>
#include <functional>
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

/// Makes every tensor whole. Sharded ones are gathered, so every rank must call this.
StateDict full_state_dict(StateDict sharded);

/// Writes a safetensors file. It appears whole or not at all, so an older one is never lost.
void save_safetensors(const std::filesystem::path& path, const StateDict& tensors,
                      const std::map<std::string, std::string>& metadata = {});

struct SafetensorsType {
  Shape shape;
  DType dtype = float32;
};

/// The same for tensors that do not fit in memory together. `make` is called once for each name,
/// those of one dtype in sorted order, and its result is converted to the dtype given.
void stream_safetensors(const std::filesystem::path& path,
                        const std::map<std::string, SafetensorsType>& types,
                        const std::function<Tensor(const std::string& name)>& make,
                        const std::map<std::string, std::string>& metadata = {});
StateDict load_safetensors(const std::filesystem::path& path);

/// A file's bytes from `offset` on, as a flat tensor that is read from disk only where it is used.
/// Writing to the tensor does not change the file.
Tensor from_file(const std::filesystem::path& path, DType dtype, std::int64_t offset = 0);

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
