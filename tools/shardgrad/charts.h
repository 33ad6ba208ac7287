#pragma once

#include <string>
#include <vector>

#include "trace_summary.h"

// The report's pictures, as inline SVG whose classes the page's style colours.
namespace tools {

/// Makes any text safe inside an element or an attribute.
std::string escaped(const std::string& text);
std::string bytes_text(double bytes);

/// In these charts, the full width stands for the time `length`, and the full height of a memory
/// chart for `most_bytes`.
std::string timeline_chart(const TraceSummary& trace, double length);
std::string memory_chart(const RankSummary& rank, double step_length, double length,
                         double most_bytes);
std::string loss_chart(const std::vector<TraceSummary>& traces);

}  // namespace tools
