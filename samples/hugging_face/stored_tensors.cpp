#include "hugging_face/stored_tensors.h"

#include <set>

#include "hugging_face/settings_file.h"

namespace samples::hugging_face {

namespace fs = std::filesystem;

static std::set<std::string> weight_files(const fs::path& folder, const std::string& stem) {
  const std::string single = stem + ".safetensors";
  const fs::path index = folder / (single + ".index.json");
  if (fs::exists(folder / single)) return {single};
  if (!fs::exists(index)) {
    for (const std::string& pickle :
         {stem + ".bin", "pytorch_" + stem + ".bin", "pytorch_" + stem + ".bin.index.json"})
      require(!fs::exists(folder / pickle), "{} has only {}; download {} too", folder.string(),
              pickle, single);
    return {single};
  }
  const Json files = SettingsFile(index).get("weight_map");
  require(files.is_object(), "{} has no weight_map", index.string());
  std::set<std::string> names;
  for (const Json& name : files) {
    require(name.is_string() && !fs::path(name.get<std::string>()).has_parent_path(),
            "{}: {} is not the name of a file beside it", index.string(), name.dump());
    names.insert(name.get<std::string>());
  }
  return names;
}

StoredTensors::StoredTensors(fs::path folder, const std::string& stem, std::string prefix,
                             std::string described_by)
    : folder_(std::move(folder)),
      prefix_(std::move(prefix)),
      described_by_(std::move(described_by)) {
  for (const std::string& name : weight_files(folder_, stem)) {
    const sg::SafetensorsFile file(folder_ / name);
    for (const std::string& key : file.keys()) {
      require(entries_.try_emplace(bare(key), file, key).second, "{} has {} twice",
              folder_.string(), bare(key));
    }
  }
}

std::string StoredTensors::bare(const std::string& name) const {
  return name.starts_with(prefix_) ? name.substr(prefix_.size()) : name;
}

void StoredTensors::expect(const std::string& name, const sg::Shape& shape) const {
  require(contains(name), "{} has no tensor '{}'", folder_.string(), name);
  const auto& [file, key] = entries_.at(bare(name));
  require(file.shape(key) == shape, "{}: {} is {}, but {} needs {}", folder_.string(), key,
          to_string(file.shape(key)), described_by_, to_string(shape));
}

void StoredTensors::load(const std::string& name, const sg::Tensor& parameter, bool transposed) {
  sg::Shape shape = parameter.full_shape();
  if (transposed) std::swap(shape[0], shape[1]);
  expect(name, shape);
  const auto [file, key] = entries_.extract(bare(name)).mapped();
  const sg::Tensor values = file.read(key);
  require(is_floating_point(values.dtype()), "{}: {} is {}, not floating-point", folder_.string(),
          key, to_string(values.dtype()));
  sg::nn::init::copy_(parameter, transposed ? values.transpose(0, 1) : values);
}

void StoredTensors::tie(const std::string& alias, const std::string& name) {
  const auto second = entries_.extract(bare(alias));
  if (!second || entries_.try_emplace(bare(name), second.mapped()).second) return;
  const auto read = [](const Entry& entry) { return entry.file.read(entry.key); };
  const sg::Tensor one = read(entries_.at(bare(name)));
  const sg::Tensor other = read(second.mapped());
  require(one.shape() == other.shape() && all(one == other).item<bool>(),
          "{}: {} differs from {}, but tie_word_embeddings says that they are one",
          folder_.string(), alias, name);
}

void StoredTensors::ignore_all_ending_in(const std::string& end) {
  std::erase_if(entries_, [&](const auto& entry) { return entry.first.ends_with(end); });
}

void StoredTensors::expect_all_taken() const {
  for (const auto& [name, entry] : entries_)
    require(false, "{}: {} has no place in the model that {} describes", folder_.string(),
            entry.key, described_by_);
}

}  // namespace samples::hugging_face
