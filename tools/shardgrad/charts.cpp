#include "charts.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace tools {
namespace {

constexpr double left = 150;
constexpr double plot_width = 830;
constexpr double top = 10;

struct Scale {
  double low;
  double high;
  double from;
  double to;

  double operator()(double value) const {
    return from + (to - from) * (high > low ? (value - low) / (high - low) : 0.5);
  }

  /// About `count` round values.
  std::vector<double> ticks(int count) const {
    const double rough = (high - low) / count;
    if (!std::isnormal(rough) || rough < 0) return {low};
    const double power = std::pow(10, std::floor(std::log10(rough)));
    const double step = power * (rough > 5 * power ? 10 : rough > 2 * power ? 5 : 2);
    std::vector<double> values;
    for (int i = 0; i <= count && (std::ceil(low / step) + i) * step <= high; ++i)
      values.push_back((std::ceil(low / step) + i) * step);
    return values;
  }
};

Scale across(double low, double high) { return {low, high, left, left + plot_width}; }

std::string label(double x, double y, const char* anchor, const std::string& text) {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)", x, y, anchor,
                     escaped(text));
}

std::string rule(double x1, double y1, double x2, double y2) {
  return fmt::format(R"(<line x1="{:.1f}" y1="{:.1f}" x2="{:.1f}" y2="{:.1f}"/>)", x1, y1, x2, y2);
}

std::string milliseconds(double microseconds) { return fmt::format("{:g} ms", microseconds / 1e3); }
std::string plain(double value) { return fmt::format("{:g}", value); }

/// The frame, with the horizontal axis below `height`.
std::string chart(const std::string& description, double height, const Scale& x,
                  std::string (*text)(double), const std::string& contents) {
  std::string axis;
  for (const double tick : x.ticks(10))
    axis += rule(x(tick), top, x(tick), height) + label(x(tick), height + 16, "middle", text(tick));
  return fmt::format(R"(<svg viewBox="0 0 1000 {:.0f}" role="img" aria-label="{}">{}{}</svg>)",
                     height + 24, description, axis, contents);
}

std::string vertical_axis(const Scale& y, std::string (*text)(double)) {
  std::string axis;
  for (const double tick : y.ticks(5))
    axis += rule(left, y(tick), left + plot_width, y(tick)) +
            label(left - 8, y(tick) + 4, "end", text(tick));
  return axis;
}

std::string lane(const std::string& name, const std::vector<Bar>& bars, double y, const Scale& x) {
  std::string drawn = label(left - 8, y + 13, "end", name);
  for (const Bar& bar : bars) {
    drawn += fmt::format(
        R"(<rect class="{0}" x="{1:.1f}" y="{2}" width="{3:.1f}" height="18"><title>{0}, {4:.3f} ms {5}</title></rect>)",
        escaped(bar.kind), x(bar.start), y, std::max(x(bar.end) - x(bar.start), 0.8),
        (bar.end - bar.start) / 1e3, escaped(bar.detail));
  }
  return drawn;
}

}  // namespace

std::string escaped(const std::string& text) {
  std::string safe;
  for (const char letter : text) {
    const bool special = std::string_view("&<>\"'").find(letter) != std::string_view::npos;
    safe += special ? fmt::format("&#{};", static_cast<int>(letter)) : std::string(1, letter);
  }
  return safe;
}

std::string bytes_text(double bytes) {
  for (const char* unit : {"B", "kB", "MB", "GB", "TB"}) {
    if (bytes < 999.5) return fmt::format("{:.3g} {}", bytes, unit);
    bytes /= 1e3;
  }
  return fmt::format("{:.3g} PB", bytes);
}

std::string timeline_chart(const TraceSummary& trace, double length) {
  const Scale x = across(0, length);
  std::string lanes;
  double y = top;
  for (const RankSummary& rank : trace.ranks) {
    lanes += lane(fmt::format("rank {} compute", rank.rank), rank.compute, y, x) +
             lane("communication", rank.communication, y + 20, x);
    y += 48;
  }
  return chart("One step of each rank", y - 6, x, milliseconds, lanes);
}

std::string memory_chart(const RankSummary& rank, double step_length, double length,
                         double most_bytes) {
  constexpr double height = 150;
  const Scale x = across(0, length);
  const Scale y{0, most_bytes, height, top};
  std::string areas;
  // The stack is drawn from the top. Each area reaches down to the axis, and the next one covers
  // its lower part.
  for (std::size_t kinds = memory_kinds.size(); kinds > 0 && !rank.memory.empty(); --kinds) {
    std::string path = fmt::format("M{:.1f},{}", x(rank.memory[0].time), height);
    for (const MemorySample& sample : rank.memory) {
      double bytes = 0;
      for (std::size_t kind = 0; kind < kinds; ++kind) bytes += sample.bytes[kind];
      path += fmt::format("H{:.1f}V{:.1f}", x(sample.time), y(bytes));
    }
    areas += fmt::format(R"(<path class="{0}" d="{1}H{2:.1f}V{3}Z"><title>{0}</title></path>)",
                         memory_kinds[kinds - 1], path, x(step_length), height);
  }
  return chart("Memory during the step", height, x, milliseconds,
               vertical_axis(y, bytes_text) + areas);
}

std::string loss_chart(const std::vector<TraceSummary>& traces) {
  constexpr double height = 160;
  Scale x = across(INFINITY, -INFINITY);
  Scale y{INFINITY, -INFINITY, height, top};
  for (const TraceSummary& trace : traces) {
    for (const auto& [step, loss] : trace.losses) {
      x = across(std::min(x.low, step), std::max(x.high, step));
      y = {std::min(y.low, loss), std::max(y.high, loss), height, top};
    }
  }
  if (x.low > x.high) return "<p>No step has a loss.</p>";
  std::string curves;
  for (std::size_t i = 0; i < traces.size(); ++i) {
    std::string points;
    for (const auto& [step, loss] : traces[i].losses)
      points += fmt::format("{:.1f},{:.1f} ", x(step), y(loss));
    curves += fmt::format(R"(<polyline class="run{}" points="{}"><title>{}</title></polyline>)",
                          i % 4, points, escaped(traces[i].title));
  }
  return chart("The loss by step", height, x, plain, vertical_axis(y, plain) + curves);
}

}  // namespace tools
