#include "shardgrad/distributed/state/manifest.h"

#include <zlib.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>

#include "shardgrad/core/check.h"
#include "shardgrad/core/file.h"
#include "shardgrad/core/json.h"

namespace shardgrad::detail {
namespace {

using Json = nlohmann::json;

constexpr const char* format_name = "shardgrad checkpoint";
constexpr int newest_version = 2;
constexpr std::int64_t largest_manifest = 64 << 20;
constexpr JsonLimits manifest_limits{.depth = 8, .values = 2'000'000};
constexpr std::string_view shard_prefix = "shard-";
constexpr std::string_view shard_suffix = ".safetensors";

#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
constexpr bool fuzzing = true;  // a fuzzer would never get past the checksum
#else
constexpr bool fuzzing = false;
#endif

std::uint32_t checksum(std::string_view bytes, std::uint32_t so_far = 0) {
  return crc32_z(so_far, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

std::int64_t count_in(const Json& value) {
  if (!value.is_number_unsigned() || value.get<std::uint64_t>() >= std::uint64_t{1} << 62U)
    throw std::invalid_argument("a count is out of range");
  return value.get<std::int64_t>();
}

Manifest::Entry entry_in(const Json& json) {
  Manifest::Entry entry{boolean, {}};
  while (to_string(entry.dtype) != json.at("dtype").get<std::string>()) {
    if (entry.dtype == float64) throw std::invalid_argument("a dtype is unknown");
    entry.dtype = static_cast<DType>(static_cast<int>(entry.dtype) + 1);
  }
  double bound = 1;
  for (const Json& size : json.at("shape").get_ref<const Json::array_t&>()) {
    bound *= std::max(static_cast<double>(count_in(size)), 1.0);
    if (entry.shape.size() == Shape::max_dims || bound >= 0x1p58)
      throw std::invalid_argument("a shape is too large");
    entry.shape.push_back(count_in(size));
  }
  return entry;
}

}  // namespace

std::string shard_name(int rank) {
  return fmt::format("{}{:05}{}", shard_prefix, rank, shard_suffix);
}

bool is_shard_name(std::string_view name) {
  if (!name.starts_with(shard_prefix) || !name.ends_with(shard_suffix)) return false;
  return name.find_first_not_of("0123456789", shard_prefix.size()) ==
         name.size() - shard_suffix.size();
}

std::string own_name(std::string name, int rank) {
  return name.insert(std::min(name.find('.'), name.size()), fmt::format("#{}", rank));
}

bool is_own_name(std::string_view name) { return name.find('#') < name.find('.'); }

FileSummary FileSummary::of(const std::filesystem::path& path) {
  const InputFile file(path);
  FileSummary summary{file.size(), 0};
  std::string block;
  for (std::int64_t offset = 0; offset < file.size(); offset += std::ssize(block)) {
    block.resize(std::min<std::int64_t>(file.size() - offset, 1 << 20));
    file.read(offset, std::as_writable_bytes(std::span(block)));
    summary.crc32 = checksum(block, summary.crc32);
  }
  return summary;
}

Manifest Manifest::parse(std::string_view text, const std::string& source) {
  if (const auto fault = find_json_fault(text, manifest_limits))
    fail("{} is corrupt or truncated: it {}", source, *fault);
  try {
    Json json = Json::parse(text);
    check(json.at("format") == format_name, "{} is not a checkpoint's manifest", source);
    const std::int64_t stated = count_in(json.at("crc32"));
    json.erase("crc32");
    check(stated == checksum(json.dump()) || fuzzing, "{} is corrupt: its checksum differs",
          source);
    if (json.at("version") != 1 && json.at("version") != newest_version)
      throw NewerFormat(fmt::format("{} has format version {}, but this release reads 1 to {}",
                                    source, json["version"].dump(), newest_version));

    Manifest manifest{count_in(json.at("step")), json.at("run"), json.at("compressed")};
    manifest.best = json.value("best", false);
    manifest.layout = json.value("layout", manifest.layout);
    for (const auto& [name, entry] : json.at("tensors").get_ref<const Json::object_t&>())
      manifest.tensors[name] = entry_in(entry);
    for (const auto& [name, file] : json.at("files").get_ref<const Json::object_t&>()) {
      check(is_shard_name(name), "{} is corrupt: '{}' is not the name of a shard", source, name);
      manifest.files[name] = {count_in(file.at("bytes")),
                              static_cast<std::uint32_t>(count_in(file.at("crc32")))};
    }
    return manifest;
  } catch (const Json::exception& error) {
    fail("{} is corrupt: {}", source, error.what());
  } catch (const std::invalid_argument& error) {
    fail("{} is corrupt: {}", source, error.what());
  }
}

Manifest Manifest::read(const std::filesystem::path& checkpoint) {
  const InputFile file(checkpoint / manifest_name);
  check(file.size() <= largest_manifest, "{} has {} bytes, over the limit of 64 MiB",
        file.path().string(), file.size());
  std::string text(file.size(), ' ');
  file.read(0, std::as_writable_bytes(std::span(text)));
  return parse(text, file.path().string());
}

void Manifest::write(const std::filesystem::path& checkpoint) const {
  Json json{{"format", format_name},
            {"version", 1},
            {"step", step},
            {"run", run},
            {"compressed", compressed},
            {"tensors", Json::object()},
            {"files", Json::object()}};
  if (best) json["best"] = true;
  if (std::ranges::any_of(std::views::keys(tensors), is_own_name))
    json.update({{"version", 2}, {"layout", layout}});
  for (const auto& [name, entry] : tensors)
    json["tensors"][name] = {{"dtype", to_string(entry.dtype)},
                             {"shape", std::vector(entry.shape.begin(), entry.shape.end())}};
  for (const auto& [name, summary] : files)
    json["files"][name] = {{"bytes", summary.bytes}, {"crc32", summary.crc32}};
  const std::uint32_t own_checksum = checksum(json.dump());
  json["crc32"] = own_checksum;
  const std::string text = json.dump(1) + '\n';
  parse(text, "the new manifest");  // what is over a limit could never be read back
  write_file_atomically(checkpoint / manifest_name, text);
}

}  // namespace shardgrad::detail
