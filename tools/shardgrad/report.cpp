#include <algorithm>

#include "charts.h"
#include "commands.h"
#include "training/require.h"

namespace tools {
namespace {

// Colours are from Okabe and Ito's palette, which stays distinct without full colour vision.
constexpr const char* head = R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>shardgrad report</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; max-width: 1000px; margin: 1.5em auto; padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.5em } h2 { font-size: 1.2em; margin: 1.4em 0 .2em } h3 { font-size: .95em; margin: .7em 0 0 }
table { border-collapse: collapse; width: 100% } th, td { padding: .25em .6em; border-bottom: 1px solid #ddd; text-align: right }
td { white-space: nowrap } th { overflow-wrap: normal }
th:first-child, td:first-child { text-align: left; white-space: normal; overflow-wrap: anywhere }
p { margin: .2em 0; color: #555 } svg { width: 100% } text { font-size: 12px; fill: #555 } line { stroke: #e6e6e6 }
rect, path { fill: var(--colour, #999) } polyline { fill: none; stroke: var(--colour); stroke-width: 2 }
.key { margin-right: 1.1em; display: inline-block } .key::before { content: ""; display: inline-block; width: .8em; height: .8em; margin-right: .35em; background: var(--colour, #999) }
.forward, .weights, .run0 { --colour: #0072b2 } .backward, .gradients { --colour: #56b4e9 } .optimizer, .run2 { --colour: #009e73 }
.waiting { --colour: #d0d0d0 } .all_reduce, .run1 { --colour: #d55e00 } .all_gather, .gathered { --colour: #e69f00 }
.reduce_scatter, .activations, .run3 { --colour: #cc79a7 } .send, .recv { --colour: #444 }
polyline.run1, polyline.run3 { stroke-dasharray: 7 5 }
</style>
<h1>shardgrad report</h1>
)";

using Traces = std::vector<TraceSummary>;

std::string key(const std::string& kind, const std::string& text) {
  return fmt::format(R"(<span class="key {}">{}</span>)", kind, escaped(text));
}

std::string legend(const auto& kinds) {
  std::string keys;
  for (const char* kind : kinds) keys += key(kind, kind);
  return "<p>" + keys + "</p>\n";
}

std::string row(const std::vector<std::string>& cells, const char* tag = "td") {
  std::string html = "<tr>";
  for (const std::string& cell : cells) html += fmt::format("<{0}>{1}</{0}>", tag, escaped(cell));
  return html + "</tr>\n";
}

std::string milliseconds(double microseconds) {
  return fmt::format("{:.2f} ms", microseconds / 1e3);
}
std::string percent(double part, double whole) {
  return whole > 0 ? fmt::format("{:.0f}%", 100 * std::min(part / whole, 1.0)) : "none";
}

const RankSummary& fullest(const TraceSummary& trace) {
  return *std::ranges::max_element(trace.ranks, {}, &RankSummary::peak_bytes);
}

std::string sent(const TraceSummary& trace, const RankSummary& rank) {
  return trace.has_replicas ? "not counted" : bytes_text(rank.bytes_sent);
}

std::string verdict(const TraceSummary& trace) {
  const std::optional<std::int64_t> late = trace.straggler();
  if (!late) return "No rank holds the others up.";
  return fmt::format(
      "Rank {} holds the others up, by {} a step.", *late,
      milliseconds(std::ranges::find(trace.ranks, *late, &RankSummary::rank)->holding_up));
}

std::string overview(const Traces& traces) {
  std::string html =
      "<table>" +
      row({"run", "step", "peak memory", "sent per step", "communication exposed"}, "th");
  for (const TraceSummary& trace : traces) {
    double communicating = 0;
    double exposed = 0;
    for (const RankSummary& rank : trace.ranks) {
      communicating += rank.communicating;
      exposed += rank.exposed;
    }
    html +=
        row({trace.title, milliseconds(trace.mean_step), bytes_text(fullest(trace).peak_bytes()),
             sent(trace, *std::ranges::max_element(trace.ranks, {}, &RankSummary::bytes_sent)),
             trace.has_replicas ? "all" : percent(exposed, communicating)});
  }
  return html +
         "</table><p>Memory and bytes are those of the busiest rank. Communication is exposed "
         "while computation waits for it.</p>\n";
}

std::string pictures(const Traces& traces) {
  double length = 0;
  double most_bytes = 0;
  for (const TraceSummary& trace : traces) {
    length = std::max(length, trace.drawn_length);
    most_bytes = std::max(most_bytes, fullest(trace).peak_bytes());
  }
  std::string html = "<h2>One step</h2>" +
                     legend(std::array{"forward", "backward", "optimizer", "waiting", "all_reduce",
                                       "all_gather", "reduce_scatter", "send"});
  for (const TraceSummary& trace : traces)
    html += fmt::format("<h3>{}: step {}</h3>{}\n", escaped(trace.title), trace.drawn_step,
                        timeline_chart(trace, length));
  html += "<h2>Memory during that step</h2>" + legend(memory_kinds);
  for (const TraceSummary& trace : traces)
    html += fmt::format("<h3>{}: rank {}</h3>{}\n", escaped(trace.title), fullest(trace).rank,
                        memory_chart(fullest(trace), trace.drawn_length, length, most_bytes));
  html += "<h2>Loss by step</h2><p>";
  for (std::size_t i = 0; i < traces.size(); ++i)
    html += key(fmt::format("run{}", i % 4), traces[i].title);
  return html + "</p>" + loss_chart(traces);
}

std::string tables(const Traces& traces) {
  constexpr std::size_t ops_shown = 8;
  std::string html = "<h2>Ranks</h2>";
  for (const TraceSummary& trace : traces) {
    html += fmt::format("<h3>{}</h3><p>{}</p><table>", escaped(trace.title), verdict(trace)) +
            row({"per step", "sent", "communicating", "waiting", "others wait for it"}, "th");
    for (const RankSummary& rank : trace.ranks)
      html += row({fmt::format("rank {}", rank.rank), sent(trace, rank),
                   milliseconds(rank.communicating), milliseconds(rank.exposed),
                   milliseconds(rank.holding_up)});
    html += "</table>\n";
  }
  html += "<h2>Costliest ops</h2>";
  for (const TraceSummary& trace : traces) {
    html += fmt::format("<h3>{}</h3><table>", escaped(trace.title)) +
            row({"op", "per step and rank", "share of the step"}, "th");
    for (std::size_t i = 0; i < std::min(ops_shown, trace.op_costs.size()); ++i) {
      const auto& [time, name] = trace.op_costs[i];
      html += row({name, milliseconds(time), percent(time, trace.mean_step)});
    }
    html += "</table>\n";
  }
  return html;
}

}  // namespace

int report_command(int argc, char** argv) {
  std::vector<std::string> paths;
  std::string output = "report.html";
  sg::training::CommandLine flags(
      "Draws traces as one page that works offline. Several are drawn to one scale.",
      "  shardgrad report ddp.json fsdp.json -o report.html\n");
  flags.list("traces", paths, "Files that --trace wrote");
  flags.text("-o,--output", output, "The page; by default report.html");
  if (const auto status = flags.parse(argc, argv)) return *status;

  Traces traces;
  for (const std::string& path : paths) {
    std::error_code absent;
    samples::require(!std::filesystem::equivalent(path, output, absent),
                     "the page would replace the trace {}", path);
    traces.push_back(TraceSummary::read(path));
  }
  sg::write_file_atomically(
      output, head + overview(traces) + pictures(traces) + tables(traces) + "</html>\n");
  for (const TraceSummary& trace : traces)
    fmt::print("{}: {} a step. {}\n", trace.title, milliseconds(trace.mean_step), verdict(trace));
  fmt::print("wrote {}\n", output);
  return 0;
}

}  // namespace tools
