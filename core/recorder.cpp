#include "shardgrad/core/recorder.h"

namespace shardgrad {
namespace detail {

Moment Recorder::now(CUstream_st* stream) const {
  Moment moment = Moment::now();
  if (device_.type == DeviceType::cuda) moment.mark = Gpu::of(device_).mark(stream);
  return moment;
}

void Recorder::add(Span span) {
  const std::scoped_lock lock(mutex_);
  if (room_-- > 0) spans_.push_back(std::move(span));
}

std::deque<Span> Recorder::take() {
  const std::scoped_lock lock(mutex_);
  room_ = 0;
  return std::exchange(spans_, {});
}

}  // namespace detail

struct TraceScope::Open {
  std::shared_ptr<detail::Recorder> recorder;
  detail::Span span;
  std::shared_ptr<void> profiler_range;
};

// Only the rank's own lane is timed on its card: DataParallel's other replicas use other cards.
void TraceScope::begin(std::string_view name, const char* category) {
  const auto [recorder, lane] = detail::tracing;
  if (recorder->full()) return;
  auto open = std::make_unique<Open>(Open{
      recorder->shared_from_this(),
      {std::string(name), category, lane, lane == 0 ? recorder->now() : detail::Moment::now()}});
  if (const auto& mark = open->span.begin.mark)
    open->profiler_range = mark->open_range(open->span.name);
  open_ = open.release();
}

void TraceScope::finish() noexcept {
  const std::unique_ptr<Open> open(std::exchange(open_, nullptr));
  try {
    open->span.end = open->span.lane == 0 ? open->recorder->now() : detail::Moment::now();
    open->span.memory = open->recorder->memory();
    open->recorder->add(std::move(open->span));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): CUDA will say it again
  }
}

}  // namespace shardgrad
