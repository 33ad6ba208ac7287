// The handout is docs/course/00_scalar_autograd.md, and scalar_autograd.h says what each function
// must do.

#include "scalar_autograd.h"

#include <cmath>
#include <unordered_map>

Value operator-(const Value& a, const Value& b) {
  // BEGIN SOLUTION
  return node(a->value - b->value, {{a, 1}, {b, -1}});
  // END SOLUTION
}

Value operator*(const Value& a, const Value& b) {
  // BEGIN SOLUTION
  return node(a->value * b->value, {{a, b->value}, {b, a->value}});
  // END SOLUTION
}

Value operator/(const Value& a, const Value& b) {
  // BEGIN SOLUTION
  const double quotient = a->value / b->value;
  return node(quotient, {{a, 1 / b->value}, {b, -quotient / b->value}});
  // END SOLUTION
}

Value tanh(const Value& a) {
  // BEGIN SOLUTION
  const double result = std::tanh(a->value);
  return node(result, {{a, 1 - result * result}});
  // END SOLUTION
}

void backward_by_paths(const Value& result, double grad) {
  // BEGIN SOLUTION
  if (result->edges.empty()) result->grad += grad;
  for (const Edge& edge : result->edges) backward_by_paths(edge.input, edge.times_slope(grad));
  // END SOLUTION
}

std::vector<Value> topological_order(const Value& result) {
  // BEGIN SOLUTION
  std::unordered_map<const Node*, int> users;
  std::vector<Value> found{result};
  for (std::size_t next = 0; next < found.size(); ++next)
    for (const Edge& edge : found[next]->edges)
      if (users[edge.input.get()]++ == 0) found.push_back(edge.input);

  // A node joins the order when the last of its users has.
  std::vector<Value> order{result};
  for (std::size_t next = 0; next < order.size(); ++next)
    for (const Edge& edge : order[next]->edges)
      if (--users[edge.input.get()] == 0) order.push_back(edge.input);
  return order;
  // END SOLUTION
}

void backward(const Value& result) {
  // BEGIN SOLUTION
  const std::vector<Value> nodes = topological_order(result);
  for (const Value& each : nodes)
    if (!each->edges.empty()) each->grad = 0;
  result->grad += 1;
  for (const Value& each : nodes)
    for (const Edge& edge : each->edges) edge.input->grad += edge.times_slope(each->grad);
  // END SOLUTION
}

// BEGIN HELPERS
namespace {

Value weighted_sum(const Neuron& neuron, const std::vector<Value>& inputs) {
  Value sum = neuron.bias;
  for (std::size_t i = 0; i < inputs.size(); ++i) sum = sum + neuron.weights[i] * inputs[i];
  return sum;
}

std::vector<Value> parameters_of(const Perceptron& model) {
  std::vector<Value> parameters = model.output.weights;
  parameters.push_back(model.output.bias);
  for (const Neuron& neuron : model.hidden) {
    parameters.insert(parameters.end(), neuron.weights.begin(), neuron.weights.end());
    parameters.push_back(neuron.bias);
  }
  return parameters;
}

}  // namespace
// END HELPERS

Value predict(const Perceptron& model, const std::vector<double>& inputs) {
  // BEGIN SOLUTION
  std::vector<Value> leaves;
  leaves.reserve(inputs.size());
  for (const double input : inputs) leaves.push_back(leaf(input));
  std::vector<Value> hidden;
  hidden.reserve(model.hidden.size());
  for (const Neuron& neuron : model.hidden) hidden.push_back(tanh(weighted_sum(neuron, leaves)));
  return weighted_sum(model.output, hidden);
  // END SOLUTION
}

double train_step(const Perceptron& model, const std::vector<Sample>& samples, double rate) {
  // BEGIN SOLUTION
  Value total = leaf(0);
  for (const Sample& sample : samples) {
    const Value error = predict(model, sample.inputs) - leaf(sample.target);
    total = total + error * error;
  }
  const Value loss = total / leaf(static_cast<double>(samples.size()));

  const std::vector<Value> parameters = parameters_of(model);
  for (const Value& parameter : parameters) parameter->grad = 0;
  backward(loss);
  for (const Value& parameter : parameters) parameter->value -= rate * parameter->grad;
  return loss->value;
  // END SOLUTION
}
