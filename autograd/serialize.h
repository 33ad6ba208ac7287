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

/// Tensors by name, such as a model's parameters or an optimizer's state.
using StateDict = std::map<std::string, Tensor>;

/// Makes every tensor whole. Sharded ones are gathered, so every rank must call this.
StateDict full_state_dict(StateDict sharded);

/// Writes a safetensors file. The file appears whole or not at all, so a failed write never
/// destroys an older file at `path`.
void save_safetensors(const std::filesystem::path& path, const StateDict& tensors,
                      const std::map<std::string, std::string>& metadata = {});

/// What `stream_safetensors` must know about a tensor before that tensor is made.
struct SafetensorsType {
  Shape shape;            ///< The shape that the tensor must have.
  DType dtype = float32;  ///< The dtype in which it is stored.
};

/// `save_safetensors` for tensors that do not fit in memory together. `make` is called once for
/// each name, in sorted order among the names of one dtype. Its result is converted to the dtype
/// that `types` gives.
void stream_safetensors(const std::filesystem::path& path,
                        const std::map<std::string, SafetensorsType>& types,
                        const std::function<Tensor(const std::string& name)>& make,
                        const std::map<std::string, std::string>& metadata = {});
/// Reads every tensor of a safetensors file onto the CPU, in the dtype in which it is stored.
StateDict load_safetensors(const std::filesystem::path& path);

/// A file's bytes from `offset` on, as a flat tensor that is read from disk only where it is used.
/// Writing to the tensor does not change the file.
Tensor from_file(const std::filesystem::path& path, DType dtype, std::int64_t offset = 0);

/// A safetensors file, checked on opening, from which tensors are read one at a time.
class SafetensorsFile {
 public:
  explicit SafetensorsFile(const std::filesystem::path& path);

  /// The tensors' names, sorted.
  std::vector<std::string> keys() const;
  /// Whether the file has a tensor of this name.
  bool contains(const std::string& name) const;
  /// A tensor's shape, without reading its elements. Throws for an unknown name.
  const Shape& shape(const std::string& name) const;
  /// Reads one tensor into new CPU memory. Throws for an unknown name.
  Tensor read(const std::string& name) const;
  /// The strings that were saved beside the tensors.
  const std::map<std::string, std::string>& metadata() const;

 private:
  std::shared_ptr<const detail::SafetensorsReader> reader_;
};

}  // namespace shardgrad
