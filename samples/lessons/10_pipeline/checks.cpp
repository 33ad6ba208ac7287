#include "grading/checks.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "pipeline.h"

namespace {

using namespace course;
using Kind = sg::dist::PipelineSchedule;
using Rows = std::vector<std::int64_t>;
using Starts = std::vector<std::vector<int>>;

constexpr std::array kinds{Kind::gpipe, Kind::one_forward_one_backward};

const char* name_of(Kind kind) { return kind == Kind::gpipe ? "GPipe" : "1F1B"; }

std::string describe(Kind kind, int stages, std::int64_t microbatches) {
  return fmt::format("{} with {} stages and {} microbatches", name_of(kind), stages, microbatches);
}

std::string text_of(const Schedule& schedule) {
  std::string text;
  for (const auto& [backward, microbatch] : schedule)
    text += fmt::format(" {}{}", backward ? 'B' : 'F', microbatch);
  return text;
}

Schedule library_schedule(Kind kind, int stage, int stages, std::int64_t microbatches) {
  Schedule schedule;
  for (const auto& action : sg::dist::pipeline_actions(kind, stage, stages, microbatches))
    schedule.push_back({action.backward, static_cast<int>(action.microbatch)});
  return schedule;
}

Schedule your_schedule(Kind kind, int stage, int stages, int microbatches) {
  return kind == Kind::gpipe ? gpipe(microbatches)
                             : one_forward_one_backward(stage, stages, microbatches);
}

void check_schedules(Kind kind) {
  for (const int stages : {1, 2, 3, 5})
    for (const int microbatches : {1, 2, 3, 5, 8})
      for (int stage = 0; stage < stages; ++stage) {
        const std::string yours = text_of(your_schedule(kind, stage, stages, microbatches));
        const std::string due = text_of(library_schedule(kind, stage, stages, microbatches));
        expect(yours == due, fmt::format("in {}, stage {} runs{} and should run{}",
                                         describe(kind, stages, microbatches), stage, yours, due));
      }
}

void check_gpipe() { check_schedules(Kind::gpipe); }
void check_1f1b() { check_schedules(Kind::one_forward_one_backward); }

/// The tick at which a stage has ended `action`, or 0 if there is no such stage.
int end_of(const Action& action, int stage, const std::vector<Schedule>& schedules,
           const std::vector<int>& ticks, const Starts& starts) {
  if (stage < 0 || stage >= std::ssize(schedules)) return 0;
  const auto found = std::ranges::find_if(schedules[stage], [&](const Action& other) {
    return other.backward == action.backward && other.microbatch == action.microbatch;
  });
  return starts[stage][found - schedules[stage].begin()] + (action.backward ? 2 : 1) * ticks[stage];
}

/// Only one timeline has no action that starts too early and none that starts late.
void check_timeline_of(Kind kind, const std::vector<int>& ticks, int microbatches) {
  const int stages = static_cast<int>(ticks.size());
  const std::string where = describe(kind, stages, microbatches);
  std::vector<Schedule> schedules(stages);
  for (int stage = 0; stage < stages; ++stage)
    schedules[stage] = library_schedule(kind, stage, stages, microbatches);
  const Starts starts = start_ticks(schedules, ticks);
  expect(std::ranges::equal(starts, schedules, {}, std::ranges::size, std::ranges::size),
         "in " + where + ", the result should have one tick for each action of each stage");

  for (int stage = 0; stage < stages; ++stage) {
    int free_at = 0;
    for (std::size_t i = 0; i < schedules[stage].size(); ++i) {
      const Action& action = schedules[stage][i];
      const int start = starts[stage][i];
      const int arrival =
          end_of(action, stage + (action.backward ? 1 : -1), schedules, ticks, starts);
      const bool is_early = start < free_at || start < arrival;
      expect(!is_early && (start == free_at || start == arrival),
             fmt::format("in {}, stage {} starts{} too {}, at tick {}: by your own ticks the stage "
                         "is free at {}, and has what it needs at {}",
                         where, stage, text_of({action}), is_early ? "early" : "late", start,
                         free_at, arrival));
      free_at = end_of(action, stage, schedules, ticks, starts);
    }
  }
}

void check_timeline() {
  using Ticks = std::vector<int>;
  for (const Ticks& ticks :
       {Ticks{2}, Ticks{1, 1}, Ticks{1, 1, 1, 1}, Ticks{1, 4, 2}, Ticks{3, 1, 1, 2, 5}})
    for (const int microbatches : {1, 2, 3, 7})
      for (const Kind kind : kinds) check_timeline_of(kind, ticks, microbatches);
}

// The model has two layers on each stage, and no two stages have inputs of one width.

std::int64_t width_before(int stage) { return 8 + stage; }

Tensors make_parameters(int stage) {
  const std::int64_t width = width_before(stage + 1);
  Tensors parameters{pattern({width, width_before(stage)}, stage) / 2, pattern({width}, stage) / 4,
                     pattern({width, width}, stage + 9) / 2, pattern({width}, stage + 9) / 4};
  for (const Tensor& parameter : parameters) parameter.requires_grad_();
  return parameters;
}

Tensor two_layers(const Tensors& parameters, const Tensor& x) {
  const Tensor hidden = sg::tanh(sg::linear(x, parameters[0], parameters[1]));
  return sg::tanh(sg::linear(hidden, parameters[2], parameters[3]));
}

Tensor mean_loss(const Tensor& output, const Tensor& target) {
  return sg::mean(sg::pow(output - target, 2));
}

/// Microbatches with the width that this stage takes.
Tensors make_microbatches(const Rows& rows, int stage, int seed) {
  Tensors microbatches;
  for (const std::int64_t count : rows)
    microbatches.push_back(pattern({count, width_before(stage)}, ++seed));
  return microbatches;
}

Stage make_stage(const Tensors& parameters, const Rows& rows, int seed, const ProcessGroup& world) {
  Stage stage;
  stage.rows = rows;
  stage.input_width = width_before(world.rank());
  stage.layers = [parameters](const Tensor& input) { return two_layers(parameters, input); };
  if (world.rank() == 0) stage.inputs = make_microbatches(rows, 0, seed);
  if (world.rank() == world.size() - 1)
    stage.loss = [targets = make_microbatches(rows, world.size(), seed)](const Tensor& output,
                                                                         int microbatch) {
      return mean_loss(output, targets.at(microbatch));
    };
  return stage;
}

/// Makes `stage` note each forward and backward of its layers in `done`.
void watch(Stage& stage, Schedule& done) {
  stage.layers = [&done, layers = stage.layers, forwards = 0](const Tensor& input) mutable {
    const int microbatch = forwards++;
    done.push_back({.backward = false, .microbatch = microbatch});
    Tensor output = layers(input);
    expect(output.requires_grad(), "the layers were run without recording for backward");
    output.register_hook([&done, microbatch](const Tensor& /*grad*/) {
      done.push_back({.backward = true, .microbatch = microbatch});
      return Tensor();
    });
    return output;
  };
}

/// The second step adds to the gradients of the first.
void check_steps(Kind kind, const Rows& rows, const ProcessGroup& world) {
  const int rank = world.rank();
  const bool last = rank == world.size() - 1;
  const Schedule schedule = library_schedule(kind, rank, world.size(), std::ssize(rows));
  const Tensors parameters = make_parameters(rank);
  std::vector<Tensors> plain(world.size());
  for (int stage = 0; stage < world.size(); ++stage) plain[stage] = make_parameters(stage);

  for (const int step : {1, 2}) {
    const std::string where =
        fmt::format("step {} of {}", step, describe(kind, world.size(), std::ssize(rows)));
    const Tensor batch = sg::cat(make_microbatches(rows, 0, step));
    Tensor x = batch;
    for (const Tensors& layers : plain) x = two_layers(layers, x);
    const Tensor expected = mean_loss(x, sg::cat(make_microbatches(rows, world.size(), step)));
    expected.backward();

    Stage stage = make_stage(parameters, rows, step, world);
    Schedule done;
    watch(stage, done);
    const sg::dist::CommStats before = world.stats();
    const double loss = run_stage(stage, schedule, world);
    const sg::dist::CommStats after = world.stats();

    expect(text_of(done) == text_of(schedule),
           fmt::format("in {}, this stage ran{} and was given{}", where, text_of(done),
                       text_of(schedule)));
    for (std::size_t i = 0; i < parameters.size(); ++i)
      expect_close(parameters[i].grad(), plain[rank][i].grad(),
                   fmt::format("the gradient of this stage's parameter {} after {}", i, where));
    const double due = last ? expected.item() : 0;
    expect(std::abs(loss - due) <= 1e-4 * due,
           fmt::format("{} returned {:.6g} here, and should return {:.6g}", where, loss, due));
    if (rank == 0) {
      expect_close(sg::cat(stage.inputs), batch, "`inputs` after " + where);
      expect(std::ranges::none_of(stage.inputs, &Tensor::requires_grad),
             "the first stage's inputs were made to need a gradient");
    }

    const std::int64_t messages = std::ssize(rows) * ((rank == 0 ? 0 : 1) + (last ? 0 : 1));
    const std::int64_t widths =
        (rank == 0 ? 0 : width_before(rank)) + (last ? 0 : width_before(rank + 1));
    const std::int64_t bytes = 4 * batch.size(0) * widths;
    const std::int64_t started = after.sends - before.sends;
    const std::int64_t sent = after.bytes_sent - before.bytes_sent;
    const bool is_pending = started == messages && sent < bytes;
    expect(
        started == messages && sent == bytes,
        fmt::format("when {} returned, this stage had started {} messages and sent {} bytes; it "
                    "should have sent {} with {} bytes{}",
                    where, started, sent, messages, bytes,
                    is_pending ? ". A send was still pending: wait for it before returning" : ""));
  }
}

void check_run() {
  for (const int stages : {1, 2, 3, 5})
    on_ranks(stages, [](ProcessGroup& world) {
      for (const Rows& rows : {Rows{2, 2, 2}, Rows{3}, Rows{4, 1}, Rows{1, 5, 2, 2, 3, 1, 4}})
        for (const Kind kind : kinds) check_steps(kind, rows, world);
    });
}

constexpr std::int64_t rows_for_memory = 64;

/// What the forward and backward of a single microbatch need on this stage, with its input.
std::int64_t bytes_for_one(const Tensors& parameters, const ProcessGroup& world) {
  return extra_bytes_held([&] {
    const Tensor input = sg::ones({rows_for_memory, width_before(world.rank())}).requires_grad_();
    const Tensor output = two_layers(parameters, input);
    output.backward(sg::ones_like(output));
  });
}

void check_memory() {
  constexpr int microbatches = 48;
  for (const int stages : {1, 2, 3})
    on_ranks(stages, [&](ProcessGroup& world) {
      const Kind kind = Kind::one_forward_one_backward;
      const Tensors parameters = make_parameters(world.rank());
      const std::int64_t one = bytes_for_one(make_parameters(world.rank()), world);
      const Stage stage = make_stage(parameters, Rows(microbatches, rows_for_memory), 0, world);
      const Schedule schedule = library_schedule(kind, world.rank(), stages, microbatches);
      const std::int64_t held = extra_bytes_held([&] { run_stage(stage, schedule, world); });
      const int allowed = stages - world.rank() + 2;
      expect(held <= allowed * one,
             fmt::format("in {}, this stage held the memory of {:.1f} microbatches; {} are enough",
                         describe(kind, stages, microbatches), 1.0 * held / one, allowed));
      check_steps(kind, Rows(4, 3), world);
    });
}

/// One row for each stage, with a character for each tick.
std::vector<std::string> draw(Kind kind, const std::vector<int>& ticks, int microbatches) {
  const int stages = static_cast<int>(ticks.size());
  std::vector<Schedule> schedules(stages);
  for (int stage = 0; stage < stages; ++stage)
    schedules[stage] = your_schedule(kind, stage, stages, microbatches);
  const Starts starts = start_ticks(schedules, ticks);
  std::vector<std::string> rows(stages);
  for (int stage = 0; stage < stages; ++stage) {
    for (std::size_t i = 0; i < schedules[stage].size(); ++i) {
      const auto [backward, microbatch] = schedules[stage][i];
      rows[stage].resize(starts.at(stage).at(i), '.');
      rows[stage].append(
          (backward ? 2 : 1) * ticks[stage],
          static_cast<char>(backward ? 'a' + microbatch % 26 : '0' + microbatch % 10));
    }
    rows[stage].resize(rows[0].size(), '.');
  }
  return rows;
}

double idle_percent(const std::vector<std::string>& rows) {
  double idle = 0;
  for (const std::string& row : rows) idle += std::ranges::count(row, '.');
  return 100 * idle / (rows.size() * rows[0].size());
}

void measure() {
  for (const Kind kind : kinds) {
    fmt::print("{}: forwards are digits, backwards are letters, and dots are idle\n",
               name_of(kind));
    for (const std::string& row : draw(kind, {1, 1, 1, 1}, 6)) fmt::print("  {}\n", row);
  }
  fmt::print(
      "With 4 stages:      idle ticks    with stage 2 twice as slow    peak kB on stage 0\n");
  fmt::print(
      "microbatches     GPipe    1F1B                 GPipe    1F1B         GPipe    1F1B\n");
  for (const int microbatches : {1, 2, 4, 8, 16, 256})
    on_ranks(4, [&](ProcessGroup& world) {
      std::vector<double> peaks;
      for (const Kind kind : kinds) {
        const Stage stage = make_stage(make_parameters(world.rank()),
                                       Rows(microbatches, rows_for_memory), 0, world);
        const Schedule schedule = your_schedule(kind, world.rank(), 4, microbatches);
        peaks.push_back(kilobytes(extra_bytes_held([&] { run_stage(stage, schedule, world); })));
      }
      if (world.rank() != 0) return;
      const auto idle = [&](Kind kind, int ticks_of_stage_2) {
        return idle_percent(draw(kind, {1, 1, ticks_of_stage_2, 1}, microbatches));
      };
      fmt::print("{:12}{:9.1f}%{:7.1f}%{:21.1f}%{:7.1f}%{:14.0f}{:8.0f}\n", microbatches,
                 idle(kinds[0], 1), idle(kinds[1], 1), idle(kinds[0], 2), idle(kinds[1], 2),
                 peaks[0], peaks[1]);
    });
}

}  // namespace

int main(int argc, char** argv) {
  return run_lesson(argc, argv,
                    {{"gpipe", check_gpipe},
                     {"1f1b", check_1f1b},
                     {"timeline", check_timeline},
                     {"run", check_run},
                     {"memory", check_memory}},
                    measure);
}
