#pragma once

#include <fmt/core.h>

#include <map>
#include <string>

#include "grading/lesson.h"

// What the lessons' checks are written with. A check passes by returning, and fails by throwing.
namespace course {

/// Throws `complaint` unless `holds`.
void expect(bool holds, const std::string& complaint);

/// Throws unless the shapes and dtypes are equal, and every element is within `tolerance` times the
/// largest expected magnitude. So a small gradient is checked as strictly as a large one.
void expect_close(const Tensor& yours, const Tensor& expected, const std::string& what,
                  double tolerance = 1e-4);

/// Runs `body` on that many ranks, as threads. Ranks that wait for each other in vain throw.
void on_ranks(int ranks, const std::function<void(ProcessGroup&)>& body);

/// Values between -1 and 1 that depend only on the shape and `seed`, so every rank can make them.
Tensor pattern(const sg::Shape& shape, int seed = 0);

std::int64_t floats_in(const Tensors& tensors);

/// The memory that this rank's tensors take now, counted in floats.
std::int64_t floats_held();

/// Runs `work`, and returns the most that this rank held during it beyond what it held before.
std::int64_t extra_bytes_held(const std::function<void()>& work);

inline double kilobytes(std::int64_t bytes) { return static_cast<double>(bytes) / 1e3; }

/// A lesson's `main`. Its argument is the name of a problem to check, `--measure` or `--list`.
/// Without an argument it measures, and then checks every problem.
int run_lesson(int argc, char** argv, const std::map<std::string, void (*)()>& problems,
               void (*measure)());

}  // namespace course
