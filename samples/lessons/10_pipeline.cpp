// Pipeline parallelism: each rank has some of the layers, and microbatches keep them all busy.

#include <map>

#include "lesson.h"

using Actions = std::vector<sg::dist::PipelineAction>;

constexpr int stages = 4;
constexpr int microbatches = 6;

// Exercise: 1F1B. A stage runs as many forwards ahead as there are stages after it, and then takes
// turns. With `microbatches` ahead, the same loop is GPipe.
Actions schedule(int ahead) {
  Actions actions;
  for (int i = 0; i < microbatches + ahead; ++i) {
    if (i < microbatches) actions.push_back({.backward = false, .microbatch = i});
    if (i >= ahead) actions.push_back({.backward = true, .microbatch = i - ahead});
  }
  return actions;
}

// Exercise: activations go forward from rank to rank, and their gradients come back. Two neighbours
// may send to each other at the same time, so sends must not wait.
void execute(const Actions& actions, const Network& network, const ProcessGroup& world) {
  const int stage = world.rank();
  const bool last = stage == stages - 1;
  std::map<std::int64_t, std::pair<Tensor, Tensor>> held;
  std::vector<sg::dist::Work> sends;
  for (const auto [backward, index] : actions) {
    auto& [input, output] = held[index];
    if (!backward) {
      input = make_batch(2 * microbatches).chunk(microbatches)[index];
      if (stage > 0) world.recv(input, stage - 1);
      output = input.requires_grad_();
      for (const int layer : {2 * stage, 2 * stage + 1})
        output = sg::tanh((*network.layers)[layer](output));
      if (!last) sends.push_back(world.send_async(output, stage + 1));
      continue;
    }
    const Tensor grad = sg::zeros_like(output);
    if (!last) world.recv(grad, stage + 1);
    last ? (loss_of(output) / microbatches).backward() : output.backward(grad);
    if (stage > 0) sends.push_back(world.send_async(input.grad(), stage - 1));
    held.erase(index);
  }
  for (sg::dist::Work& send : sends) send.wait();
}

/// Each action takes one tick, and starts when its neighbour has delivered.
void draw(const char* name, const std::function<int(int stage)>& ahead) {
  fmt::print("{}: forwards are digits, backwards letters\n", name);
  std::vector<std::string> rows(stages);
  std::vector<std::size_t> done(stages);
  for (std::size_t tick = 0; tick < 2 * std::size_t{microbatches + stages - 1}; ++tick) {
    for (int stage = 0; stage < stages; ++stage) {
      const Actions actions = schedule(ahead(stage));
      const auto [backward, index] = actions.at(std::min(done[stage], actions.size() - 1));
      const char mark = static_cast<char>((backward ? 'a' : '0') + index);
      const int source = stage + (backward ? 1 : -1);
      const bool ready = done[stage] < actions.size() &&
                         (source < 0 || source == stages || rows[source].find(mark) < tick);
      rows[stage] += ready ? mark : '.';
      if (ready) ++done[stage];
    }
  }
  for (int stage = 0; stage < stages; ++stage) fmt::print("  stage {}  {}\n", stage, rows[stage]);
}

int main() {
  return grade(stages, [](ProcessGroup& world) {
    const Actions actions = schedule(stages - 1 - world.rank());
    expect(
        actions == sg::dist::pipeline_actions(sg::dist::PipelineSchedule::one_forward_one_backward,
                                              world.rank(), stages, microbatches),
        "the schedule is 1F1B");
    if (world.rank() == 0) {
      draw("GPipe", [](int /*stage*/) { return microbatches; });
      draw("1F1B", [](int stage) { return stages - 1 - stage; });
    }

    const auto yours = make_network();
    execute(actions, *yours, world);
    const auto whole = make_network();
    loss_of(whole(make_batch(2 * microbatches))).backward();
    const int own = 2 * world.rank();
    expect_close((*yours->layers)[own]->weight.grad(), (*whole->layers)[own]->weight.grad(),
                 "the gradient");
  });
}
