#include "shardgrad/core/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <nlohmann/json.hpp>

#include "shardgrad/core/json.h"

namespace shardgrad::detail {
namespace {

using Json = nlohmann::json;

static_assert(std::endian::native == std::endian::little);
constexpr std::int64_t length_bytes = 8;
constexpr std::uint64_t largest_header = 100'000'000;
constexpr JsonLimits header_limits{.depth = 8, .values = 2'000'000, .unique_keys = true};
constexpr const char* metadata_key = "__metadata__";
constexpr std::array<std::string_view, 8> dtype_names{"BOOL", "U8",   "I32", "I64",
                                                      "F16",  "BF16", "F32", "F64"};

/// A fault in the header, before the file's name is put in front.
struct Malformed : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Values>
void expect(bool holds, fmt::format_string<const Values&...> text, const Values&... values) {
  if (!holds) throw Malformed(fmt::format(text, values...));
}

std::vector<std::int64_t> sizes_in(const Json& tensor, const std::string& name, const char* field) {
  const auto is_size = [](const Json& n) {
    return n.is_number_unsigned() && n.get<std::uint64_t>() < std::uint64_t{1} << 62U;
  };
  const auto list = tensor.find(field);
  expect(
      list != tensor.end() && list->is_array() && std::all_of(list->begin(), list->end(), is_size),
      "'{}': {} is not a list of sizes", name, field);
  return list->get<std::vector<std::int64_t>>();
}

SafetensorsEntry parse_entry(const std::string& name, const Json& tensor, std::int64_t data_start) {
  expect(tensor.is_object() && tensor.contains("dtype") && tensor["dtype"].is_string(),
         "'{}' has no dtype", name);
  const auto dtype = tensor["dtype"].get<std::string>();
  const auto* known = std::ranges::find(dtype_names, dtype);
  expect(known != dtype_names.end(), "'{}' has the unsupported dtype {}", name, dtype);

  const std::vector<std::int64_t> sizes = sizes_in(tensor, name, "shape");
  expect(std::ssize(sizes) <= Shape::max_dims, "'{}' has {} dimensions, over the limit of {}", name,
         sizes.size(), Shape::max_dims);
  double bound = 1;
  for (const std::int64_t size : sizes) bound *= std::max(static_cast<double>(size), 1.0);
  expect(bound < 0x1p58, "'{}' has too many elements: {}", name, Shape(sizes));

  const std::vector<std::int64_t> range = sizes_in(tensor, name, "data_offsets");
  expect(range.size() == 2, "'{}': data_offsets is not a pair", name);
  const SafetensorsEntry entry{static_cast<DType>(known - dtype_names.begin()), sizes,
                               data_start + range[0]};
  expect(range[1] - range[0] == entry.bytes(),
         "'{}' has the wrong size: {} {} takes {} bytes, not {}", name, entry.dtype, entry.shape,
         entry.bytes(), range[1] - range[0]);
  return entry;
}

/// Names the files that are most often taken for weights, by their first eight bytes.
void refuse_other_formats(std::string_view start) {
  expect(start != "version ", "it is a Git LFS pointer; fetch the weights with git lfs pull");
  expect(!start.starts_with("PK\3\4"), "it is a zip archive, such as torch.save writes");
  expect(!start.starts_with("\x1F\x8B\x08"), "it is compressed with gzip");
  expect(!std::ranges::all_of(start, [](char c) { return c >= ' ' || c == '\n' || c == '\r'; }),
         "it is text, which starts with '{}'", start);
}

template <class Key>
std::vector<const SafetensorsEntries::value_type*> sorted_by(const SafetensorsEntries& entries,
                                                             Key key) {
  std::vector<const SafetensorsEntries::value_type*> order;
  for (const auto& entry : entries) order.push_back(&entry);
  std::ranges::sort(order, {}, [&](const auto* entry) {
    return std::pair(key(entry->second), std::string_view(entry->first));
  });
  return order;
}

}  // namespace

SafetensorsReader::SafetensorsReader(const std::filesystem::path& path) : file_(path) {
  try {
    parse_header();
  } catch (const Malformed& fault) {
    fail("{} is not a valid safetensors file: {}", path.string(), fault.what());
  }
}

void SafetensorsReader::parse_header() {
  expect(file_.size() >= length_bytes, "truncated: it has {} bytes", file_.size());
  std::uint64_t length = 0;
  file_.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length > largest_header) {
    const auto start = std::bit_cast<std::array<char, length_bytes>>(length);
    refuse_other_formats({start.data(), start.size()});
  }
  expect(length <= largest_header, "its header claims {} bytes, over the limit of 100 MB", length);
  const std::int64_t data_start = length_bytes + static_cast<std::int64_t>(length);
  expect(data_start <= file_.size(), "truncated: the header ends at byte {} of {}", data_start,
         file_.size());

  std::string text(length, ' ');
  file_.read(length_bytes, std::as_writable_bytes(std::span(text)));
  // The parser would take a zero byte for the end, and ignore what follows.
  expect(text.find('\0') == std::string::npos, "the header has a zero byte");
  expect(text.starts_with('{'), "the header is not a JSON object");
  if (const auto fault = find_json_fault(text, header_limits))
    throw Malformed("the header " + *fault);
  const Json header = Json::parse(text);
  for (const auto& [name, value] : header.items()) {
    if (name != metadata_key) {
      entries_[name] = parse_entry(name, value, data_start);
    } else if (!value.is_null()) {
      expect(value.is_object() &&
                 std::all_of(value.begin(), value.end(), std::mem_fn(&Json::is_string)),
             "{} does not map strings to strings", metadata_key);
      metadata_ = value.get<SafetensorsMetadata>();
    }
  }
  check_coverage(data_start);
}

void SafetensorsReader::check_coverage(std::int64_t data_start) const {
  std::int64_t end = data_start;
  for (const auto* named :
       sorted_by(entries_, [](const auto& e) { return std::pair(e.offset, e.bytes()); })) {
    const auto& [name, entry] = *named;
    expect(entry.offset >= end, "'{}' overlaps the tensor before it", name);
    expect(entry.offset == end, "there is a gap before '{}'", name);
    end += entry.bytes();
    expect(end <= file_.size(), "truncated: '{}' ends at byte {} of {}", name, end, file_.size());
  }
  expect(end == file_.size(), "{} bytes follow the last tensor", file_.size() - end);
}

const SafetensorsEntry& SafetensorsReader::entry(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) fail("{} has no tensor '{}'", file_.path().string(), name);
  return found->second;
}

Array SafetensorsReader::read(const std::string& name) const {
  const SafetensorsEntry& found = entry(name);
  Array array(found.shape, found.dtype, cpu);
  file_.read(found.offset, array.bytes());
  if (found.dtype == boolean) {  // any other byte in a bool is undefined behaviour
    for (std::byte& value : array.bytes()) value = static_cast<std::byte>(value != std::byte{0});
  }
  return array;
}

void write_safetensors(const std::filesystem::path& path, const SafetensorsEntries& entries,
                       const SafetensorsMetadata& metadata,
                       const std::function<Array(const std::string& name)>& fetch) {
  check(!entries.contains(metadata_key), "safetensors: a tensor cannot be named {}", metadata_key);
  // Widest first, which aligns every tensor for readers that map the file.
  const auto order =
      sorted_by(entries, [](const auto& entry) { return -element_size(entry.dtype); });
  Json header = Json::object();
  if (!metadata.empty()) header[metadata_key] = metadata;
  std::int64_t end = 0;
  for (const auto* named : order) {
    const auto& [name, entry] = *named;
    header[name] = {{"dtype", dtype_names.at(static_cast<std::size_t>(entry.dtype))},
                    {"shape", std::vector(entry.shape.begin(), entry.shape.end())},
                    {"data_offsets", {end, end + entry.bytes()}}};
    end += entry.bytes();
  }
  std::string text;
  try {
    text = header.dump();
  } catch (const Json::type_error& error) {
    fail("safetensors: names and metadata must be UTF-8: {}", error.what());
  }
  text.resize(round_up(std::ssize(text), length_bytes), ' ');
  const std::uint64_t length = text.size();
  check(length <= largest_header, "safetensors: a header of {} bytes is over the limit of 100 MB",
        length);

  AtomicFile file(path);
  file.write(std::as_bytes(std::span(&length, 1)));
  file.write(std::as_bytes(std::span(text)));
  for (const auto* named : order) file.write(fetch(named->first).bytes());
  file.commit();
}

}  // namespace shardgrad::detail
