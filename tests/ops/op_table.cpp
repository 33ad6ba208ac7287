#include "ops/op_table.h"

#include <fmt/core.h>

#include <map>

namespace op_tests {
namespace {

auto& families() {
  static std::map<std::string, std::vector<Row> (*)()> by_name;
  return by_name;
}

/// Odd multiples of 1/32 in a scrambled order, which repeats after 96.
double made_up(std::int64_t position) {
  return static_cast<double>(2 * ((37 * position + 11) % 96) - 95) / 32;
}

double element(const Input& input, DType dtype, std::int64_t index, std::int64_t offset) {
  const bool given = !input.values.empty();
  double value = given ? input.values[index % input.values.size()] : made_up(offset + index);
  if (input.positive) value = std::abs(value) * input.scale;
  if (is_floating_point(dtype)) return value;
  if (dtype == boolean) return value > 0 ? 1 : 0;
  if (!std::isfinite(value)) return 1;
  value = std::ceil(given ? value : 3 * value);
  return dtype == uint8 ? std::abs(value) : value;
}

std::string json_list(const auto& items, const auto& to_json) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : ",") + to_json(item);
  return '[' + text + ']';
}

std::string variant_as_json(const Case& test, const Variant& variant) {
  std::size_t position = 0;
  const auto input_as_json = [&](const Tensor& input) {
    // JSON has no NaN, so numbers travel as text.
    const auto quoted = [](double value) { return fmt::format(R"("{}")", value); };
    const bool gradient = is_differentiated(test.inputs[position++], variant);
    return fmt::format(R"({{"dtype":"{}","shape":{},"values":{},"gradient":{}}})",
                       to_string(input.dtype()), to_string(input.shape()),
                       json_list(input.to_vector<double>(), quoted),
                       gradient && variant.has_gradients());
  };
  return fmt::format(R"({{"wide":{},"inputs":{}}})", variant.dtype == float64,
                     json_list(make_inputs(test, variant), input_as_json));
}

}  // namespace

Family::Family(const char* name, std::vector<Row> (*rows)()) { families()[name] = rows; }

const std::vector<Row>& op_table() {
  static const std::vector<Row> table = [] {
    std::vector<Row> rows;
    for (const auto& [family, rows_of_family] : families()) {
      for (const Row& row : rows_of_family()) rows.emplace_back(row).family = family;
    }
    return rows;
  }();
  return table;
}

const std::vector<Variant>& variants() {
  static const std::vector<Variant> all = [] {
    std::vector<Variant> list;
    for (const DType dtype : {float64, float32, bfloat16, float16, int64, int32, uint8, boolean})
      list.push_back({to_string(dtype), dtype});
    list.push_back({.name = "no rows", .emptied = 2});
    list.push_back({.name = "no columns", .emptied = 3});
    list.push_back({.name = "scalar", .scalar = true});
    return list;
  }();
  return all;
}

std::vector<Tensor> make_inputs(const Case& test, const Variant& variant, Device device) {
  std::vector<Tensor> tensors;
  std::int64_t offset = 0;
  for (const Input& input : test.inputs) {
    Shape shape;
    if (!variant.scalar) {
      for (const std::int64_t size : input.shape)
        shape.push_back(size == variant.emptied ? 0 : size);
    }
    const DType dtype = input.dtype.value_or(variant.dtype);
    std::vector<double> values(shape.numel());
    for (std::int64_t i = 0; i < shape.numel(); ++i) values[i] = element(input, dtype, i, offset);
    offset += shape.numel();
    tensors.push_back(from_data(values, shape, {.dtype = dtype, .device = device}));
  }
  return tensors;
}

bool is_differentiated(const Input& input, const Variant& variant) {
  return !input.dtype && is_floating_point(variant.dtype);
}

std::string table_as_json() {
  return json_list(op_table(), [](const Row& row) {
    const auto case_as_json = [](const Case& test) {
      const auto run = [&](const Variant& variant) { return variant_as_json(test, variant); };
      return fmt::format(R"({{"pytorch":"{}","variants":{}}})", test.expression.pytorch,
                         test.expression.error.empty() ? json_list(variants(), run) : "[]");
    };
    return fmt::format(R"({{"family":"{}","name":"{}","cases":{}}})", row.family, row.name,
                       json_list(row.cases, case_as_json));
  });
}

}  // namespace op_tests
