#include "trace_summary.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>

#include "text/files.h"
#include "training/require.h"

namespace tools {
namespace {

using Json = nlohmann::json;
using samples::require;

struct Interval {
  double start;
  double end;

  double length() const { return end - start; }
  bool has(double time) const { return time >= start && time < end; }
};

struct Span : Interval {
  std::string name;
  std::string category;
  Json arguments;
};

struct RankEvents {
  std::vector<Span> steps;
  std::vector<Span> compute;
  std::vector<Span> communication;
  std::vector<MemorySample> memory;
  bool has_replicas = false;
};

std::map<std::int64_t, RankEvents> events_by_rank(const Json& trace) {
  std::map<std::int64_t, RankEvents> ranks;
  for (const Json& event : trace.at("traceEvents")) {
    RankEvents& rank = ranks[event.at("pid").get<std::int64_t>()];
    if (event.at("ph") == "C") {
      MemorySample& sample = rank.memory.emplace_back(MemorySample{event.at("ts"), {}});
      for (std::size_t i = 0; i < memory_kinds.size(); ++i)
        sample.bytes[i] = event.at("args").at(memory_kinds[i]);
    }
    if (event.at("ph") != "X") continue;
    const double start = event.at("ts");
    Span span{{start, start + event.at("dur").get<double>()},
              event.at("name"),
              event.at("cat"),
              event.value("args", Json::object())};
    if (span.category == "step") {
      rank.steps.push_back(std::move(span));
    } else if (span.category == "communication") {
      rank.communication.push_back(std::move(span));
    } else if (event.at("tid") == 0) {
      rank.compute.push_back(std::move(span));
    } else {
      rank.has_replicas = true;
    }
  }
  for (auto& [number, rank] : ranks) {
    std::ranges::sort(rank.compute, {},
                      [](const Span& span) { return std::pair(span.start, -span.end); });
    std::ranges::sort(rank.communication, {}, &Span::start);
    std::ranges::sort(rank.memory, {}, &MemorySample::time);
  }
  return ranks;
}

/// The steps that every rank has traced in detail. If there are several, the first is left out as a
/// warm-up. A trace that marks no steps counts as one step.
std::vector<std::pair<std::int64_t, Interval>> detailed_steps(
    const std::map<std::int64_t, RankEvents>& ranks) {
  std::map<std::int64_t, std::vector<Interval>> by_number;
  Interval all{INFINITY, -INFINITY};
  const auto widen = [](Interval& whole, const Interval& part) {
    whole = {std::min(whole.start, part.start), std::max(whole.end, part.end)};
  };
  for (const auto& [number, rank] : ranks) {
    for (const Span& step : rank.steps) {
      if (step.arguments.at("detailed") == true)
        by_number[step.arguments.at("step")].push_back(step);
    }
    for (const auto* spans : {&rank.compute, &rank.communication}) {
      for (const Span& span : *spans) widen(all, span);
    }
  }
  std::vector<std::pair<std::int64_t, Interval>> steps;
  for (const auto& [number, parts] : by_number) {
    if (parts.size() != ranks.size()) continue;
    Interval& whole = steps.emplace_back(number, parts[0]).second;
    for (const Interval& part : parts) widen(whole, part);
  }
  if (steps.size() > 1) steps.erase(steps.begin());
  if (steps.empty() && all.length() > 0 && ranks.begin()->second.steps.empty())
    steps.emplace_back(0, all);
  return steps;
}

/// The rank's own bounds of a step, which differ a little from the others'.
Interval own_step(const RankEvents& rank, const std::pair<std::int64_t, Interval>& step) {
  const auto own = std::ranges::find_if(
      rank.steps, [&](const Span& span) { return span.arguments.at("step") == step.first; });
  return own != rank.steps.end() ? Interval(*own) : step.second;
}

/// Calls `visit(stretch, open spans)` for the stretches in which the innermost span stays the same.
void for_each_stretch(const std::vector<Span>& spans, const auto& visit) {
  std::vector<const Span*> open;
  double now = 0;
  const auto advance_to = [&](double time) {
    while (!open.empty()) {
      const double end = std::min(open.back()->end, time);
      if (end > now) visit(Interval{std::exchange(now, end), end}, open);
      if (open.back()->end > time) break;
      open.pop_back();
    }
    now = time;
  };
  for (const Span& span : spans) {
    advance_to(span.start);
    open.push_back(&span);
  }
  advance_to(INFINITY);
}

std::string phase_of(const std::vector<const Span*>& open) {
  if (open.back()->category == "wait") return "waiting";
  for (const Span* span : open) {
    if (span->category == "pass") return "backward";
    if (span->category == "optimizer") return "optimizer";
  }
  return "forward";
}

/// The outermost open op, so that an op's time includes that of the ops that it calls.
std::string op_of(const std::vector<const Span*>& open) {
  for (const Span* span : open) {
    if (span->category == "op" || span->category == "optimizer") return span->name;
    if (span->category == "backward") return span->name + " (backward)";
  }
  return {};
}

double union_length(const std::vector<Span>& sorted, const Interval& within) {
  double total = 0;
  double reached = within.start;
  for (const Span& span : sorted) {
    const double end = std::min(span.end, within.end);
    total += std::max(end - std::max(span.start, reached), 0.0);
    reached = std::max(reached, end);
  }
  return total;
}

RankSummary summarise(std::int64_t number, const RankEvents& events, const Interval& window,
                      const Interval& drawn, double origin,
                      std::map<std::string, double>& op_costs) {
  RankSummary rank{number};
  for_each_stretch(events.compute, [&](const Interval& stretch,
                                       const std::vector<const Span*>& open) {
    if (!window.has(stretch.start)) return;
    const std::string phase = phase_of(open);
    if (phase == "waiting") rank.exposed += stretch.length();
    if (const std::string op = op_of(open); phase != "waiting" && !op.empty())
      op_costs[op] += stretch.length();
    if (!drawn.has(stretch.start)) return;
    const Bar bar{stretch.start - origin, stretch.end - origin, phase};
    const bool continues = !rank.compute.empty() && rank.compute.back().kind == phase &&
                           bar.start - rank.compute.back().end < drawn.length() / 1000;
    continues ? static_cast<void>(rank.compute.back().end = bar.end) : rank.compute.push_back(bar);
  });
  rank.communicating = union_length(events.communication, window);
  for (const Span& span : events.communication) {
    const double bytes = span.arguments.at("bytes");
    if (window.has(span.start)) rank.bytes_sent += bytes;
    if (drawn.has(span.start))
      rank.communication.push_back(
          {span.start - origin, span.end - origin, span.name,
           fmt::format("{}, {:.0f} bytes sent", span.arguments.at("label").get<std::string>(),
                       bytes)});
  }
  for (const MemorySample& sample : events.memory) {
    if (sample.time <= drawn.start) rank.memory.clear();
    if (sample.time < drawn.end)
      rank.memory.push_back({std::max(sample.time, drawn.start) - origin, sample.bytes});
  }
  return rank;
}

/// How long each rank held up the others. A collective starts when its last rank arrives, so that
/// rank is charged with the time by which it came after the second to last.
std::map<std::int64_t, double> delays_by_rank(const std::map<std::int64_t, RankEvents>& ranks,
                                              const Interval& window) {
  std::map<std::pair<std::string, std::int64_t>, std::vector<std::pair<double, std::int64_t>>>
      waits;
  for (const auto& [number, rank] : ranks) {
    for (const Span& span : rank.communication) {
      // In a pipeline, stages wait for each other by design.
      if (window.has(span.end) && span.name != "send" && span.name != "recv")
        waits[{span.arguments.at("group"), span.arguments.at("number")}].emplace_back(
            span.arguments.at("wait_us"), number);
    }
  }
  std::map<std::int64_t, double> delays;
  for (auto& [collective, by_rank] : waits) {
    std::ranges::sort(by_rank);
    if (by_rank.size() > 1) delays[by_rank[0].second] += by_rank[1].first - by_rank[0].first;
  }
  return delays;
}

TraceSummary summarise(const Json& trace, const std::string& source) {
  const Json& facts = trace.at("otherData");
  require(facts.at("format") == "shardgrad trace", "{} is not a trace that shardgrad wrote",
          source);
  require(facts.at("version") == 1,
          "{} has format version {}, but this release reads only version 1", source,
          facts["version"].dump());
  const std::map<std::int64_t, RankEvents> ranks = events_by_rank(trace);
  const auto steps = detailed_steps(ranks);
  require(!steps.empty(),
          "{} has no whole step: it is empty, or a step has more spans than a trace keeps", source);

  auto by_length = steps;
  std::ranges::sort(by_length, {}, [](const auto& step) { return step.second.length(); });
  const auto& typical = by_length[(by_length.size() - 1) / 2];
  const Interval window{steps.front().second.start, steps.back().second.end};
  const auto count = static_cast<double>(steps.back().first - steps.front().first + 1);
  TraceSummary summary{facts.at("title"), typical.first, typical.second.length(),
                       window.length() / count};
  summary.has_replicas = ranks.begin()->second.has_replicas;
  if (summary.title.empty()) summary.title = source;

  std::map<std::string, double> op_costs;
  std::map<std::int64_t, double> delays = delays_by_rank(ranks, window);
  for (const auto& [number, events] : ranks) {
    const Interval own_window{own_step(events, steps.front()).start,
                              own_step(events, steps.back()).end};
    RankSummary& rank = summary.ranks.emplace_back(summarise(
        number, events, own_window, own_step(events, typical), typical.second.start, op_costs));
    rank.holding_up = delays[number];
    for (double* total : {&rank.bytes_sent, &rank.communicating, &rank.exposed, &rank.holding_up})
      *total /= count;
  }
  for (const auto& [name, time] : op_costs)
    summary.op_costs.emplace_back(time / count / static_cast<double>(ranks.size()), name);
  std::ranges::sort(summary.op_costs, std::greater());
  for (const Span& step : ranks.begin()->second.steps) {
    if (step.arguments.at("loss").is_number())
      summary.losses.emplace_back(step.arguments["step"], step.arguments["loss"]);
  }
  return summary;
}

}  // namespace

double MemorySample::total() const { return std::accumulate(bytes.begin(), bytes.end(), 0.0); }

double RankSummary::peak_bytes() const {
  return memory.empty() ? 0 : std::ranges::max(memory, {}, &MemorySample::total).total();
}

TraceSummary TraceSummary::read(const std::filesystem::path& path) {
  try {
    return summarise(samples::read_json(path), path.string());
  } catch (const Json::exception& error) {
    throw sg::Error(
        fmt::format("{} is not a trace that shardgrad wrote: {}", path.string(), error.what()));
  }
}

std::optional<std::int64_t> TraceSummary::straggler() const {
  const RankSummary& worst = *std::ranges::max_element(ranks, {}, &RankSummary::holding_up);
  const auto comparable = [&](const RankSummary& rank) {
    return 2 * rank.holding_up > worst.holding_up;
  };
  if (worst.holding_up < 0.1 * mean_step || std::ranges::count_if(ranks, comparable) > 1)
    return std::nullopt;
  return worst.rank;
}

}  // namespace tools
