#include "grading/checks.h"

#include <pthread.h>

#include <cmath>
#include <exception>
#include <set>

#include "scalar_autograd.h"

namespace {

using namespace course;
using Values = std::vector<Value>;
using Backward = void (*)(const Value&);

void expect_near(double yours, double expected, const std::string& what, double tolerance = 1e-9) {
  expect(std::abs(yours - expected) <= tolerance * (1 + std::abs(expected)),
         fmt::format("{} is {:.10g} and should be {:.10g}", what, yours, expected));
}

/// Compares an op's slopes with central differences of the same formula on plain numbers.
void check_op(const std::string& name, const auto& formula) {
  constexpr double h = 1e-6;
  for (const auto& [x, y] : {std::pair{0.7, -1.9}, {-2.0, 0.4}, {0.0, 3.0}, {1.5, 1.5}}) {
    const Value a = leaf(x);
    const Value b = x == y ? a : leaf(y);
    const Value result = formula(a, b);
    const std::string call = fmt::format("{} at a = {} and b = {}", name, x, y);
    expect_near(result->value, formula(x, y), call);
    expect(a->value == x && b->value == y && a->grad == 0 && b->grad == 0,
           name + " changed an operand");

    std::map<Value, double> yours;
    for (const Edge& edge : result->edges) {
      expect(edge.input == a || edge.input == b, name + " has an edge that leads to no operand");
      yours[edge.input] += edge.times_slope(1);
    }
    std::map<Value, double> slopes;
    slopes[a] += (formula(x + h, y) - formula(x - h, y)) / (2 * h);
    slopes[b] += (formula(x, y + h) - formula(x, y - h)) / (2 * h);
    expect_near(yours[a], slopes[a], "the slope by a of " + call, 1e-7);
    expect_near(yours[b], slopes[b], "the slope by b of " + call, 1e-7);
  }
}

void check_ops() {
  using std::tanh;
  check_op("a - b", [](const auto& a, const auto& b) { return a - b; });
  check_op("a * b", [](const auto& a, const auto& b) { return a * b; });
  check_op("a / b", [](const auto& a, const auto& b) { return a / b; });
  check_op("tanh(a)", [](const auto& a, const auto& /*b*/) { return tanh(a); });
}

/// A graph that needs none of the student's ops. Inputs come before their users in `nodes`.
struct Graph {
  /// `inputs` gives, for each node, the places of its inputs. The last node is the result.
  Graph(std::string title, const std::vector<std::vector<int>>& inputs) : name(std::move(title)) {
    for (const std::vector<int>& places : inputs) {
      std::vector<Edge> list;
      list.reserve(places.size());
      for (const int place : places) list.emplace_back(nodes[place], std::sin(++edges) + 1.2);
      nodes.push_back(node(0, std::move(list)));
    }
  }

  /// d nodes[result] / d nodes[by], found in the forward direction.
  double derivative(int result, const Value& by) const {
    std::map<Value, double> change{{by, 1}};
    for (const Value& each : nodes)
      for (const Edge& edge : each->edges) change[each] += edge.times_slope(change[edge.input]);
    return change[nodes[result]];
  }

  std::string name;
  Values nodes;
  int edges = 0;
};

/// Every node uses the one before it twice, as in y = y * y.
Graph ladder(int depth) {
  std::vector<std::vector<int>> inputs(1);
  for (int i = 0; i < depth; ++i) inputs.push_back({i, i});
  return {fmt::format("{} squarings", depth), inputs};
}

std::vector<Graph> small_graphs() {
  std::vector<std::vector<int>> tangle(4);
  for (int i = 4; i < 14; ++i) tangle.push_back({(i * i + 3) % (i - 1), i - 1, i - 4});
  return {{"a lone leaf", {{}}},
          {"a * b", {{}, {}, {0, 1}}},
          {"x * x", {{}, {0, 0}}},
          {"a diamond", {{}, {0}, {1}, {1}, {2, 3}}},
          {"a diamond with a long left side", {{}, {0}, {1}, {2}, {3}, {4, 1}}},
          {"a diamond with a long right side", {{}, {0}, {1}, {2}, {3}, {1, 4}}},
          {"a tangle", tangle},
          ladder(10)};
}

/// Starts from the result twice and then from a node in the middle. The leaves must add that up.
void check_gradients(Backward run, double factor) {
  for (const Graph& graph : small_graphs()) {
    const int last = static_cast<int>(graph.nodes.size()) - 1;
    std::map<Value, double> due;
    int calls = 0;
    for (const int start : {last, last, last / 2}) {
      run(graph.nodes[start]);
      ++calls;
      for (const Value& each : graph.nodes) {
        if (!each->edges.empty()) continue;
        due[each] += factor * graph.derivative(start, each);
        expect_near(each->grad, due[each],
                    fmt::format("in {}, after call {}, a leaf's grad", graph.name, calls));
      }
    }
  }
}

std::int64_t work_of(Backward run, const Value& result) {
  slopes_used = 0;
  run(result);
  return slopes_used;
}

void by_paths(const Value& result) { backward_by_paths(result, 1); }

void check_paths() {
  check_gradients([](const Value& result) { backward_by_paths(result, -0.5); }, -0.5);
  const std::int64_t work = work_of(by_paths, ladder(3).nodes.back());
  expect(work == 14, fmt::format("the paths through 3 squarings use 14 slopes, and not {}", work));
}

/// Gives `check` a chain of 10,000 additions, on a thread whose stack is too small to recurse in.
void on_deep_chain(void (*check)(const Values& chain)) {
  fmt::print("Trying a chain of 10000 nodes. If that crashes, a recursion went too deep.\n");
  struct Task {
    void (*check)(const Values&);
    Values chain;
    std::exception_ptr error;
  } task{check, {leaf(0)}, {}};
  while (task.chain.size() < 10000) task.chain.push_back(node(0, {{task.chain.back(), 1}}));

  const auto run = [](void* pointer) -> void* {
    Task& given = *static_cast<Task*>(pointer);
    try {
      given.check(given.chain);
    } catch (...) {
      given.error = std::current_exception();
    }
    return nullptr;
  };
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 256 << 10);
  pthread_t thread{};
  expect(pthread_create(&thread, &attributes, run, &task) == 0, "no thread could be started");
  pthread_join(thread, nullptr);
  pthread_attr_destroy(&attributes);
  // Freeing the nodes from the result down keeps their destructors from recursing too.
  while (!task.chain.empty()) task.chain.pop_back();
  if (task.error) std::rethrow_exception(task.error);
}

void check_order_of(const Graph& graph) {
  for (const Value& each : graph.nodes) each->grad = 7;
  const Values order = topological_order(graph.nodes.back());
  const std::string whose = "the order of " + graph.name;
  std::map<Value, std::size_t> place;
  for (const Value& each : order)
    expect(place.emplace(each, place.size()).second, whose + " has a node twice");
  expect(order.size() == graph.nodes.size(),
         fmt::format("{} has {} nodes of {}", whose, order.size(), graph.nodes.size()));
  for (const Value& each : graph.nodes) {
    expect(place.contains(each), whose + " lacks a node");
    expect(each->grad == 7 && each->value == 0, "topological_order changed a node");
    for (const Edge& edge : each->edges)
      expect(place[each] < place[edge.input], whose + " has a node after one of its inputs");
  }
}

void check_order() {
  for (const Graph& graph : small_graphs()) {
    check_order_of(graph);
    check_order_of(graph);
  }
  on_deep_chain([](const Values& chain) {
    expect(topological_order(chain.back()) == Values(chain.rbegin(), chain.rend()),
           "the order of the chain is wrong");
  });
  fmt::print("Trying 60 squarings. If that does not end, every path is being followed.\n");
  check_order_of(ladder(60));
}

void check_backward() {
  check_gradients(backward, 1);
  for (const Graph& graph : small_graphs()) {
    const std::int64_t work = work_of(backward, graph.nodes.back());
    expect(work <= graph.edges, fmt::format("backward used {} slopes for {} edges in {}", work,
                                            graph.edges, graph.name));
  }
  on_deep_chain([](const Values& chain) {
    backward(chain.back());
    expect_near(chain.front()->grad, 1, "the grad at the far end of the chain");
  });
}

Neuron neuron_from(const Tensor& weights, const Tensor& bias) {
  Neuron neuron{{}, leaf(bias.item())};
  for (const double weight : weights.to_vector<double>()) neuron.weights.push_back(leaf(weight));
  return neuron;
}

/// The hidden weights and biases, and then the output's, for the library to train.
Tensors make_parameters(std::int64_t inputs, std::int64_t hidden) {
  Tensors parameters{pattern({hidden, inputs}, 1), pattern({hidden}, 2), pattern({1, hidden}, 3),
                     pattern({1}, 4)};
  for (Tensor& parameter : parameters) parameter = parameter.to(sg::float64).requires_grad_();
  return parameters;
}

Perceptron model_from(const Tensors& parameters) {
  Perceptron model{{}, neuron_from(parameters[2], parameters[3])};
  for (std::int64_t i = 0; i < parameters[1].numel(); ++i)
    model.hidden.push_back(neuron_from(parameters[0][i], parameters[1][i]));
  return model;
}

void expect_same(const Neuron& yours, const Neuron& expected, const std::string& which) {
  expect_near(yours.bias->value, expected.bias->value, "the bias of " + which);
  for (std::size_t i = 0; i < expected.weights.size(); ++i)
    expect_near(yours.weights[i]->value, expected.weights[i]->value, "a weight of " + which);
}

void spoil_grads(const Neuron& neuron) {
  neuron.bias->grad = 3;
  for (const Value& weight : neuron.weights) weight->grad = -2;
}

std::int64_t edges_below(const Value& result, std::set<Value>& seen) {
  if (!seen.insert(result).second) return 0;
  std::int64_t edges = 0;
  for (const Edge& edge : result->edges) edges += 1 + edges_below(edge.input, seen);
  return edges;
}

void check_train() {
  for (const auto& [inputs, hidden] : {std::pair{2, 3}, {4, 1}}) {
    const Tensors parameters = make_parameters(inputs, hidden);
    const Perceptron model = model_from(parameters);
    for (int step = 1; step <= 4; ++step) {
      const Tensor x = pattern({step + 2, inputs}, step).to(sg::float64);
      const Tensor targets = pattern({step + 2, 1}, 9).to(sg::float64);
      const Tensor outputs = sg::linear(sg::tanh(sg::linear(x, parameters[0], parameters[1])),
                                        parameters[2], parameters[3]);
      std::vector<Sample> samples;
      std::int64_t most_slopes = 0;
      for (std::int64_t i = 0; i < x.size(0); ++i) {
        samples.push_back({x[i].to_vector<double>(), targets[i].item()});
        const Value prediction = predict(model, samples[i].inputs);
        expect_near(prediction->value, outputs[i].item(), "a prediction");
        std::set<Value> seen;
        most_slopes += edges_below(prediction, seen) + 16;
      }

      std::string when = fmt::format("after step {}", step);
      if (step == 3) {
        spoil_grads(model.output);
        for (const Neuron& neuron : model.hidden) spoil_grads(neuron);
        when += ", which began with old numbers in every grad,";
      }

      const double rate = 0.1 * step;
      const Tensor loss = sg::mean(sg::pow(outputs - targets, 2));
      slopes_used = 0;
      expect_near(train_step(model, samples, rate), loss.item(),
                  fmt::format("the loss of step {}", step));
      expect(slopes_used <= most_slopes,
             fmt::format("train_step used {} slopes, and {} are enough; predict each sample once, "
                         "and go down each edge once",
                         slopes_used, most_slopes));
      const Tensors grads = sg::autograd::grad({loss}, parameters);
      for (std::size_t i = 0; i < grads.size(); ++i) parameters[i].detach() -= rate * grads[i];

      const Perceptron due = model_from(parameters);
      expect_same(model.output, due.output, "the output neuron " + when);
      for (int i = 0; i < hidden; ++i)
        expect_same(model.hidden[i], due.hidden[i], fmt::format("hidden neuron {} {}", i, when));
    }
  }
}

void measure() {
  fmt::print("Slopes used for y = y * y, repeated\nsquarings  by paths  in order\n");
  std::int64_t most = 0;
  for (const int depth : {2, 4, 6, 8, 10, 12}) {
    Value y = leaf(1);
    for (int i = 0; i < depth; ++i) y = y * y;
    most = work_of(by_paths, y);
    fmt::print("{:9}{:10}{:10}\n", depth, most, work_of(backward, y));
  }
  const double seconds = std::ldexp(static_cast<double>(most), 60 - 12) / 1e9;
  fmt::print(
      "Doubled up to 60 squarings, the paths take {:.0f} years at a billion slopes a second\n",
      seconds / (365.25 * 24 * 3600));

  fmt::print("\nLearning exclusive or, with 4 hidden neurons\n");
  const std::vector<Sample> samples{{{0, 0}, 0}, {{0, 1}, 1}, {{1, 0}, 1}, {{1, 1}, 0}};
  const Perceptron model = model_from(make_parameters(2, 4));
  for (int step = 0; step <= 200; ++step) {
    const double loss = train_step(model, samples, 0.2);
    if (step % 40 == 0) fmt::print("step {:3}  loss {:.5f}\n", step, loss);
  }
  for (const Sample& sample : samples)
    fmt::print("{} xor {} = {:5.2f}\n", sample.inputs[0], sample.inputs[1],
               predict(model, sample.inputs)->value);
}

}  // namespace

int main(int argc, char** argv) {
  return run_lesson(argc, argv,
                    {{"ops", check_ops},
                     {"paths", check_paths},
                     {"order", check_order},
                     {"backward", check_backward},
                     {"train", check_train}},
                    measure);
}
