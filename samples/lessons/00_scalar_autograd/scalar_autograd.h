#pragma once

#include <memory>
#include <utility>

#include "grading/lesson.h"

// An autograd engine on single numbers. It uses nothing of the library.

struct Node;
/// A handle: copies refer to the same node, and `value.get()` is that node's address.
using Value = std::shared_ptr<Node>;

/// How often `times_slope` has been called. The checks measure your work by it.
inline std::int64_t slopes_used = 0;

/// Leads from a result to one of its operands. The slope is d result / d operand.
class Edge {
 public:
  Edge(Value operand, double slope) : input(std::move(operand)), slope_(slope) {}

  double times_slope(double grad) const {
    ++slopes_used;
    return grad * slope_;
  }

  Value input;

 private:
  double slope_;
};

struct Node {
  double value = 0;
  std::vector<Edge> edges;  // none in a leaf
  double grad = 0;
};

inline Value node(double value, std::vector<Edge> edges) {
  return std::make_shared<Node>(Node{value, std::move(edges)});
}
inline Value leaf(double value) { return node(value, {}); }

/// The first op, as an example of the others.
inline Value operator+(const Value& a, const Value& b) {
  return node(a->value + b->value, {{a, 1}, {b, 1}});
}

// Each of these returns a new node, whose edges lead straight to the operands. `a` and `b` may be
// the same node.
Value operator-(const Value& a, const Value& b);
Value operator*(const Value& a, const Value& b);
Value operator/(const Value& a, const Value& b);
Value tanh(const Value& a);

/// Adds `grad` times d result / d leaf to the `grad` of every leaf that `result` depends on. It
/// follows each path by recursion, and calls `times_slope` once for each edge that it goes down.
void backward_by_paths(const Value& result, double grad);

/// `result` and all the nodes that it depends on, once each, and each before all of its inputs.
/// It changes no node, and the graph may be too deep for recursion.
std::vector<Value> topological_order(const Value& result);

/// Adds d result / d leaf to the `grad` of every leaf that `result` depends on, with at most one
/// `times_slope` for each edge. The `grad` of the other nodes is yours to use. It may be called
/// again, on the same graph or on one that shares nodes with it.
void backward(const Value& result);

/// bias + the sum of weights[i] * inputs[i]. The weights and the bias are leaves.
struct Neuron {
  std::vector<Value> weights;
  Value bias;
};

/// Every hidden neuron sees all the inputs, and is followed by tanh. The output neuron sees those
/// results, and has no tanh.
struct Perceptron {
  std::vector<Neuron> hidden;
  Neuron output;
};

struct Sample {
  std::vector<double> inputs;
  double target;
};

/// The model's output, as a graph that leads to its weights and biases.
Value predict(const Perceptron& model, const std::vector<double>& inputs);

/// The loss is the mean over the samples of (prediction - target)^2. Subtracts `rate` times its
/// gradient from the value of every weight and bias, and returns the loss from before that update.
/// What their `grad` held before plays no part. It uses at most one `times_slope` for each edge of
/// one prediction of each sample, and 16 more for each sample.
double train_step(const Perceptron& model, const std::vector<Sample>& samples, double rate);
