#include "shardgrad/distributed/state/trace.h"

#include <nlohmann/json.hpp>
#include <set>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/core/check.h"
#include "shardgrad/core/cuda.h"
#include "shardgrad/core/file.h"
#include "shardgrad/core/recorder.h"

namespace shardgrad::dist {
namespace {

using namespace detail;
using OrderedJson = nlohmann::ordered_json;
using Clock = std::chrono::steady_clock;

constexpr int format_version = 1;
constexpr std::size_t most_steps = 4096;
constexpr std::array memory_kinds{"weights", "gradients", "optimizer", "activations", "gathered"};

std::string text_of(const OrderedJson& json) {
  return json.dump(-1, ' ', false, OrderedJson::error_handler_t::replace);
}

std::string lane_name(int lane) {
  if (lane >= Recorder::first_communication_lane) return "communication";
  return lane == 0 ? "compute" : fmt::format("replica {}", lane);
}

/// The time 0 of the trace. Ranks on one machine share a clock, and all take rank 0's reading. On
/// several machines, each rank takes the moment at which it left a barrier.
Clock::time_point common_origin(const ProcessGroup& group) {
  group.barrier_async("the start of a trace").wait();
  const Clock::time_point own = Clock::now();
  const Tensor first = tensor(std::int64_t{own.time_since_epoch().count()});
  group.broadcast(first, 0);
  const Clock::time_point theirs{Clock::duration(first.item<std::int64_t>())};
  return group.local_size() >= group.size() &&
                 std::chrono::abs(own - theirs) < std::chrono::seconds(1)
             ? theirs
             : own;
}

}  // namespace

class Trace::State {
 public:
  State(ProcessGroup group, const TraceOptions& options)
      : group_(std::move(group)),
        title_(options.title),
        origin_(common_origin(group_)),
        recorder_(std::make_shared<Recorder>(options.device, options.max_spans)) {
    if (options.device.type == DeviceType::cuda)
      cuda::synchronize(options.device);  // so that both clocks start at the same moment
    step_began_ = start_ = recorder_->now();
    tracing = {recorder_.get()};
  }
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() { stop(); }

  void end_step(std::int64_t number, double loss) {
    const Moment began = std::exchange(step_began_, recorder_->now());
    const bool detailed = !recorder_->full();
    if (steps_seen_++ % step_stride_ == 0)
      steps_.push_back({number, loss, detailed, began, step_began_});
    if (steps_.size() < most_steps) return;
    for (std::size_t i = 1; i < most_steps / 2; ++i) steps_[i] = steps_[2 * i];
    steps_.resize(most_steps / 2);
    step_stride_ *= 2;
  }

  void save(const std::filesystem::path& path) {
    check(tracing.recorder == recorder_.get(),
          "Trace: it has been saved already, or belongs to another rank");
    stop();
    group_.barrier_async("the end of a trace").wait();
    const std::string own = events();
    if (group_.rank() != 0) {
      group_.send(tensor(std::ssize(own)), 0);
      group_.send(
          from_data(std::span(reinterpret_cast<const std::uint8_t*>(own.data()), own.size())), 0);
      return;
    }
    int heard = 1;
    try {
      AtomicFile file(path);
      const auto write = [&](const auto& bytes) { file.write(std::as_bytes(std::span(bytes))); };
      write(
          R"({"otherData":)" +
          text_of({{"format", "shardgrad trace"}, {"version", format_version}, {"title", title_}}) +
          ",\n\"traceEvents\":[\n");
      write(own);
      while (heard < group_.size()) {
        write(std::string_view(",\n"));
        write(events_of(heard++).to_vector<std::uint8_t>());
      }
      write(std::string_view("\n]}\n"));
      file.commit();
    } catch (const Error&) {
      while (heard < group_.size()) events_of(heard++);  // or they would wait to send
      throw;
    }
  }

 private:
  struct Step {
    std::int64_t number;
    double loss;
    bool detailed;
    Moment begin;
    Moment end;
  };

  Tensor events_of(int rank) const {
    const Tensor size = tensor(0);
    group_.recv(size, rank);
    const Tensor text = empty({size.item<std::int64_t>()}, {.dtype = uint8});
    group_.recv(text, rank);
    return text;
  }

  void stop() const {
    if (tracing.recorder == recorder_.get()) tracing = {};
  }

  /// In whole nanoseconds, so that spans still nest after rounding.
  std::int64_t time_of(const Moment& moment) const {
    const auto nanoseconds = [](auto duration) {
      return std::chrono::round<std::chrono::nanoseconds>(duration).count();
    };
    if (!moment.mark) return nanoseconds(moment.host - origin_);
    return nanoseconds(start_.host - origin_) +
           nanoseconds(std::chrono::duration<double>(moment.mark->seconds_since(*start_.mark)));
  }

  std::string events() const {
    std::string text;
    const auto add = [&](const char* phase, const std::string& name, int lane,
                         const OrderedJson& more) {
      OrderedJson event{{"ph", phase}, {"name", name}, {"pid", group_.rank()}, {"tid", lane}};
      event.update(more);
      text += (text.empty() ? "" : ",\n") + text_of(event);
    };
    const auto microseconds = [](std::int64_t nanoseconds) {
      return static_cast<double>(nanoseconds) / 1e3;
    };
    const auto timed = [&](const char* category, const Moment& begin, const Moment& end,
                           const OrderedJson& arguments) {
      const std::int64_t start = time_of(begin);
      OrderedJson fields{{"cat", category},
                         {"ts", microseconds(start)},
                         {"dur", microseconds(std::max<std::int64_t>(time_of(end) - start, 0))}};
      if (!arguments.is_null()) fields["args"] = arguments;
      return fields;
    };

    add("M", "process_name", 0, {{"args", {{"name", fmt::format("rank {}", group_.rank())}}}});
    for (const Step& step : steps_)
      add("X", "step", 0,
          timed("step", step.begin, step.end,
                {{"step", step.number}, {"loss", step.loss}, {"detailed", step.detailed}}));
    std::set<int> lanes{0};
    std::optional<MemoryStats> shown;
    for (const Span& span : recorder_->take()) {
      OrderedJson arguments;
      if (const auto& facts = span.communication)
        arguments = {{"label", facts->label},
                     {"group", facts->group},
                     {"number", facts->number},
                     {"bytes", facts->bytes_sent},
                     {"wait_us", 1e6 * facts->waited_seconds}};
      add("X", span.name, span.lane, timed(span.category, span.begin, span.end, arguments));
      lanes.insert(span.lane);
      if (!span.memory || (shown && shown->live_by_kind == span.memory->live_by_kind)) continue;
      shown = span.memory;
      OrderedJson bytes;
      for (std::size_t kind = 0; kind < memory_kinds.size(); ++kind)
        bytes[memory_kinds[kind]] = shown->live_by_kind[kind];
      add("C", "memory", 0, {{"ts", microseconds(time_of(span.end))}, {"args", bytes}});
    }
    for (const int lane : lanes)
      add("M", "thread_name", lane, {{"args", {{"name", lane_name(lane)}}}});
    return text;
  }

  ProcessGroup group_;
  std::string title_;
  Clock::time_point origin_;
  std::shared_ptr<Recorder> recorder_;
  Moment start_;
  Moment step_began_;
  std::vector<Step> steps_;
  std::int64_t steps_seen_ = 0;
  std::int64_t step_stride_ = 1;
};

Trace::Trace(const ProcessGroup& group, const TraceOptions& options) {
  check(tracing.recorder == nullptr, "Trace: this rank is being traced already");
  state_ = std::make_unique<State>(group, options);
}

Trace::~Trace() = default;

void Trace::end_step(std::int64_t step, double loss) { state_->end_step(step, loss); }

void Trace::save(const std::filesystem::path& path) { state_->save(path); }

}  // namespace shardgrad::dist
