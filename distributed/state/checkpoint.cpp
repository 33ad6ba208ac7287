#include "shardgrad/distributed/state/checkpoint.h"

#include <set>

#include "shardgrad/autograd/tensor_impl.h"
#include "shardgrad/core/safetensors.h"
#include "shardgrad/distributed/state/folder.h"
#include "shardgrad/distributed/state/shards.h"

namespace shardgrad::dist {

using detail::Manifest;

std::vector<std::filesystem::path> Checkpoint::list(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> found = detail::list_checkpoints(folder);
  if (found.empty() && exists(folder / detail::manifest_name)) found.push_back(folder);
  return found;
}

Checkpoint::Checkpoint(std::filesystem::path path)
    : path_(std::move(path)), manifest_(std::make_shared<Manifest>(Manifest::read(path_))) {}

std::int64_t Checkpoint::step() const { return manifest_->step; }
int Checkpoint::ranks() const { return static_cast<int>(manifest_->files.size()); }

std::int64_t Checkpoint::bytes() const {
  std::uint64_t total = 0;
  for (const auto& [name, file] : manifest_->files) total += file.bytes;
  return static_cast<std::int64_t>(total);
}

std::vector<std::string> Checkpoint::parts() const {
  std::set<std::string> names;
  for (const auto& [name, entry] : manifest_->tensors)
    names.insert(name.substr(0, name.find_first_of(".#")));
  return {names.begin(), names.end()};
}

void Checkpoint::verify() const {
  detail::verify_shards(path_, *manifest_);
  detail::open_shards(path_, *manifest_);
}

StateDict Checkpoint::state(const std::string& part) const {
  detail::check(std::ranges::count(parts(), part) > 0, "{} has no part '{}'", path_.string(), part);
  StateDict tensors = detail::part_of(detail::open_shards(path_, *manifest_), part);
  detail::check(!tensors.empty(), "each rank of {} has a '{}' of its own, so there is no whole one",
                path_.string(), part);
  return tensors;
}

void Checkpoint::extract(const std::string& part, const std::filesystem::path& file) const {
  StateDict tensors = state(part);
  detail::SafetensorsEntries entries;
  for (const auto& [name, tensor] : tensors) entries[name] = {tensor.dtype(), tensor.shape()};
  detail::write_safetensors(file, entries, {{"format", "pt"}}, [&](const std::string& name) {
    return detail::array_of(tensors.extract(name).mapped());
  });
}

}  // namespace shardgrad::dist
