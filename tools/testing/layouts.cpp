#include "shardgrad/testing/layouts.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "shardgrad/autograd/ops/random.h"
#include "shardgrad/distributed/launching/run.h"
#include "shardgrad/optim/sgd.h"
#include "shardgrad/testing/close.h"
#include "shardgrad/testing/context.h"

namespace shardgrad::testing {
namespace {

using training::Layout;

/// What one rank saw. There is a state before the first step, and one after each.
struct History {
  std::vector<double> losses;
  std::vector<StateDict> states;
};

StateDict copy_of_state(const nn::Module& model) {
  StateDict state = model.state_dict();
  for (auto& [name, tensor] : state) tensor = tensor.detach().to(cpu).clone();
  return state;
}

History train(const Trainee& trainee, const dist::Dataset& data, const LayoutOptions& options) {
  const auto& [model, loss] = trainee;
  const std::vector<Tensor> parameters = model.module().parameters();
  const std::unique_ptr<optim::Optimizer> optimizer =
      options.optimizer ? options.optimizer(parameters)
                        : std::make_unique<optim::SGD>(parameters, optim::SGDOptions{.lr = 0.1});
  if (model.layout().offload) optimizer->offload(&model.module());
  History history{.states = {copy_of_state(model.module())}};
  for (const dist::Batch& batch :
       dist::DataLoader(data, model.data_group(),
                        {.global_batch = options.batch.value_or(data.size()),
                         .endless = true,
                         .microbatch = model.layout().microbatch})) {
    history.losses.push_back(compute_gradients(model, batch, loss).mean);
    optimizer->step();
    history.states.push_back(copy_of_state(model.module()));
    if (std::ssize(history.losses) == options.steps) break;
  }
  return history;
}

int ranks_of(const Layout& layout) {
  return static_cast<int>(layout.ranks != 0 ? layout.ranks : layout.tp * layout.pp * layout.cp);
}

/// Every rank's history.
std::vector<History> train_on(const Layout& layout, const TraineeFactory& make,
                              const dist::Dataset& data, const LayoutOptions& options) {
  const int ranks = layout.strategy == "dp" ? 1 : std::max(ranks_of(layout), 1);
  std::vector<History> histories(ranks);
  const auto body = [&](const dist::ProcessGroup& world) {
    if (world.backend() != "threads") throw Error("ranks are threads here; use no launcher");
    manual_seed(0);
    histories[world.rank()] = train(make(layout, world), data, options);
  };
  dist::spawn(body, {.ranks = ranks,
                     .threads = static_cast<int>(layout.threads),
                     .timeout_seconds = layout.timeout});
  return histories;
}

double largest_change(const Tensor& before, const Tensor& after) {
  const std::vector<double> from = before.to_vector<double>();
  const std::vector<double> to = after.to_vector<double>();
  double largest = 0;
  for (std::size_t i = 0; i < std::min(from.size(), to.size()); ++i) {
    if (from[i] != to[i]) largest = std::max(largest, std::abs(to[i] - from[i]));
  }
  return largest;
}

/// Looks only at floating-point tensors: a count in a buffer says nothing about how weights move.
double largest_change(const StateDict& before, const StateDict& after) {
  double largest = 0;
  for (const auto& [name, tensor] : before) {
    if (is_floating_point(tensor.dtype()))
      largest = std::max(largest, largest_change(tensor, after.at(name)));
  }
  return largest;
}

/// Weights move little in a step, so the tolerance goes by how far each has moved since `start`.
void compare_states(const StateDict& actual, const StateDict& expected, const StateDict& start,
                    double tolerance) {
  if (actual.size() != expected.size())
    throw Error(fmt::format("{} tensors, expected {}", actual.size(), expected.size()));
  // A gradient that is 0 on paper consists of rounding errors, which differ between layouts.
  const double noise = largest_change(start, expected) / 100;
  for (const auto& [name, wanted] : expected) {
    if (!actual.contains(name)) refuse(name, "the tensor is missing");
    CloseOptions allowed;
    if (is_floating_point(wanted.dtype()))
      allowed.atol = tolerance * std::max(largest_change(start.at(name), wanted), noise);
    refuse(name, mismatch(actual.at(name), wanted, allowed));
  }
}

void compare_histories(const History& actual, const History& expected, double tolerance) {
  for (std::size_t step = 0; step < expected.states.size(); ++step) {
    within(step == 0 ? "before training" : fmt::format("step {}", step), [&] {
      if (step > 0) {
        const double loss = actual.losses[step - 1];
        const double wanted = expected.losses[step - 1];
        if (!(std::abs(loss - wanted) <= tolerance * std::max(std::abs(wanted), 1e-3)))
          throw Error(fmt::format("the loss is {}, expected {}", loss, wanted));
      }
      compare_states(actual.states[step], expected.states[step], expected.states[0], tolerance);
    });
  }
}

/// The run that the layouts are compared with. Throws if it diverges or changes nothing.
History train_on_one_rank(const Layout& like, const TraineeFactory& make, const dist::Dataset& data,
                          const LayoutOptions& options) {
  History history =
      train_on({.precision = like.precision, .device = like.device}, make, data, options)[0];
  if (!std::isfinite(history.losses.back()))
    throw Error("the loss is not finite; give options.optimizer a smaller rate");
  if (largest_change(history.states.front(), history.states.back()) == 0)
    throw Error("training changes nothing, so there is nothing to compare");
  return history;
}

std::string name_of(const Layout& layout) {
  std::string name = layout.strategy.empty() ? "" : layout.strategy + ", ";
  name += fmt::format("ranks {}", ranks_of(layout));
  for (const auto& [field, value] : {std::pair("tp", layout.tp),
                                     {"pp", layout.pp},
                                     {"cp", layout.cp},
                                     {"accumulate", layout.accumulate}}) {
    if (value != 1) name += fmt::format(", {} {}", field, value);
  }
  return layout.sequence_parallel ? name + ", sequence parallel" : name;
}

}  // namespace

void verify_layouts(const TraineeFactory& make, const dist::Dataset& data,
                    const std::vector<Layout>& layouts, const LayoutOptions& options) {
  if (layouts.empty() || options.steps < 1 || data.size() == 0)
    throw Error("needs at least one layout, one step and one sample");
  std::map<std::string, History> on_one_rank;  // by precision and device
  for (std::size_t i = 0; i < layouts.size(); ++i) {
    const Layout& layout = layouts[i];
    History& expected = on_one_rank[layout.precision + layout.device];
    if (expected.losses.empty())
      within("on one rank", [&] { expected = train_on_one_rank(layout, make, data, options); });
    const double tolerance = options.tolerance.value_or(layout.dtype() == float32 ? 1e-3 : 0.1);
    within(fmt::format("layout {} ({})", i, name_of(layout)), [&] {
      int rank = 0;
      for (const History& history : train_on(layout, make, data, options))
        within(fmt::format("rank {}", rank++),
               [&] { compare_histories(history, expected, tolerance); });
    });
  }
}

}  // namespace shardgrad::testing
