#include "shardgrad/autograd/serialize.h"

#include "shardgrad/autograd/tensor_impl.h"
#include "shardgrad/core/safetensors.h"

namespace shardgrad {

StateDict full_state_dict(StateDict sharded) {
  for (auto& [name, tensor] : sharded) tensor = tensor.full_tensor();
  return sharded;
}

Tensor from_file(const std::filesystem::path& path, DType dtype, std::int64_t offset) {
  const detail::InputFile file(path);
  const std::int64_t element = element_size(dtype);
  const std::int64_t bytes = file.size() - offset;
  detail::check(dtype != boolean, "from_file: not every byte is a bool; use uint8");
  detail::check(offset >= 0 && bytes >= 0 && offset % element == 0 && bytes % element == 0,
                "from_file: bytes {} to {} of {} are not whole, aligned {} elements", offset,
                file.size(), path.string(), dtype);
  if (bytes == 0) return detail::wrap({{0}, dtype, cpu});
  const std::shared_ptr<std::byte> mapping = file.map();
  const auto array =
      detail::Array::released({bytes / element}, dtype, cpu, {}, {mapping, mapping.get() + offset});
  array.storage().acquire();
  return detail::wrap(array);
}

void save_safetensors(const std::filesystem::path& path, const StateDict& tensors,
                      const std::map<std::string, std::string>& metadata) {
  std::map<std::string, SafetensorsType> types;
  for (const auto& [name, tensor] : tensors) {
    detail::check(tensor.defined(), "save_safetensors: '{}' is undefined", name);
    types[name] = {tensor.shape(), tensor.dtype()};
  }
  stream_safetensors(
      path, types, [&](const std::string& name) { return tensors.at(name); }, metadata);
}

void stream_safetensors(const std::filesystem::path& path,
                        const std::map<std::string, SafetensorsType>& types,
                        const std::function<Tensor(const std::string&)>& make,
                        const std::map<std::string, std::string>& metadata) {
  detail::SafetensorsEntries entries;
  for (const auto& [name, type] : types) entries[name] = {type.dtype, type.shape};
  detail::write_safetensors(path, entries, metadata, [&](const std::string& name) {
    const auto& [shape, dtype] = types.at(name);
    const Tensor tensor = make(name);
    detail::check(tensor.defined() && tensor.shape() == shape,
                  "stream_safetensors: '{}' should have the shape {}, got {}", name, shape,
                  tensor.defined() ? to_string(tensor.shape()) : "an undefined tensor");
    return kernels::contiguous(detail::array_of(tensor.detach().to(dtype).to(cpu)));
  });
}

StateDict load_safetensors(const std::filesystem::path& path) {
  const SafetensorsFile file(path);
  StateDict tensors;
  for (const std::string& name : file.keys()) tensors[name] = file.read(name);
  return tensors;
}

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path)
    : reader_(std::make_shared<detail::SafetensorsReader>(path)) {}

std::vector<std::string> SafetensorsFile::keys() const {
  std::vector<std::string> names;
  for (const auto& [name, entry] : reader_->entries()) names.push_back(name);
  return names;
}

bool SafetensorsFile::contains(const std::string& name) const {
  return reader_->entries().contains(name);
}
const Shape& SafetensorsFile::shape(const std::string& name) const {
  return reader_->entry(name).shape;
}
Tensor SafetensorsFile::read(const std::string& name) const {
  return detail::wrap(reader_->read(name));
}
const std::map<std::string, std::string>& SafetensorsFile::metadata() const {
  return reader_->metadata();
}

}  // namespace shardgrad
