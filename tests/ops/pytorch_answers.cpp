#include "ops/pytorch_answers.h"

#include <stdexcept>

#include "support/checks.h"

namespace op_tests {
namespace {

constexpr const char* stale = "the fixture does not fit this row: run tests/fixtures/make_ops.py";

std::vector<double> read_reversed(const Row& row, const char* suffix) {
  const SafetensorsFile file(support::fixture("ops/" + row.family + ".safetensors"));
  const std::string key = row.name + suffix;
  if (!file.contains(key)) throw std::runtime_error(stale);
  const std::vector<double> numbers = file.read(key).to_vector<double>();
  return {numbers.rbegin(), numbers.rend()};
}

template <class T>
T take(std::vector<double>& numbers) {
  if (numbers.empty()) throw std::runtime_error(stale);
  const double number = numbers.back();
  numbers.pop_back();
  return static_cast<T>(number);
}

std::vector<Tensor> take_tensors(std::vector<double>& numbers, int count) {
  std::vector<Tensor> tensors;
  for (int i = 0; i < count; ++i) {
    const int code = take<int>(numbers);
    if (code < 0 || code > static_cast<int>(float64)) throw std::runtime_error(stale);
    Shape shape;
    for (int dims = take<int>(numbers); dims > 0; --dims) shape.push_back(take<int>(numbers));
    std::vector<double> values(shape.numel());
    for (double& value : values) value = take<double>(numbers);
    tensors.push_back(from_data(values, shape, {.dtype = static_cast<DType>(code)}));
  }
  return tensors;
}

}  // namespace

PyTorchAnswers::PyTorchAnswers(const Row& row)
    : wide_(read_reversed(row, ".wide")), narrow_(read_reversed(row, ".narrow")) {}

std::optional<kit::Answer> PyTorchAnswers::next(const Variant& variant) {
  std::vector<double>& numbers = variant.dtype == float64 ? wide_ : narrow_;
  const int outputs = take<int>(numbers);
  if (outputs < 0) return std::nullopt;
  kit::Answer result{take_tensors(numbers, outputs)};
  result.gradients = take_tensors(numbers, take<int>(numbers));
  return result;
}

}  // namespace op_tests
