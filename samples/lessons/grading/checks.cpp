#include "grading/checks.h"

#include <cmath>
#include <cstdio>

void not_written_yet(const char* function) {
  throw sg::Error(fmt::format("{}: not written yet", function));
}

namespace course {
namespace {

Tensor comparable(const Tensor& tensor) { return tensor.detach().to(sg::float64).flatten(); }

/// Names the factor if `yours` is a multiple of `expected`, as when a sum stands in for a mean.
std::string common_factor(const Tensor& yours, const Tensor& expected) {
  const double factor = (sg::sum(yours * expected) / sg::sum(expected * expected)).item();
  const bool explains = sg::norm(yours - expected * factor).item() < 1e-3 * sg::norm(yours).item();
  if (!explains || std::abs(factor - 1) < 0.01 || yours.numel() < 2) return "";
  return fmt::format(", and all of it is {:.3g} times what it should be", factor);
}

}  // namespace

void expect(bool holds, const std::string& complaint) {
  if (!holds) throw sg::Error(complaint);
}

void expect_close(const Tensor& yours, const Tensor& expected, const std::string& what,
                  double tolerance) {
  expect(yours.defined(), what + " is undefined");
  expect(yours.shape() == expected.shape(),
         fmt::format("{} has the shape {}, and should have {}", what, to_string(yours.shape()),
                     to_string(expected.shape())));
  expect(yours.dtype() == expected.dtype(),
         fmt::format("{} is {}, and should be {}", what, to_string(yours.dtype()),
                     to_string(expected.dtype())));
  if (expected.numel() == 0) return;

  const Tensor wanted = comparable(expected).to(sg::cpu);
  const Tensor given = comparable(yours).to(sg::cpu);
  const double largest = sg::max(abs(sg::masked_fill(wanted, ~sg::isfinite(wanted), 0))).item();
  const Tensor right = (given == wanted) | (abs(given - wanted) <= tolerance * largest);
  if (sg::all(right).item<bool>()) return;
  const auto first = sg::argmin(right.to(sg::int64)).item<std::int64_t>();
  throw sg::Error(fmt::format("{} is wrong: element {} is {:.7g} and should be {:.7g}{}", what,
                              first, given[first].item(), wanted[first].item(),
                              common_factor(given, wanted)));
}

void on_ranks(int ranks, const std::function<void(ProcessGroup&)>& body) {
  sg::dist::spawn(
      body,
      {.ranks = ranks, .backend = sg::dist::Backend::threads, .threads = 1, .timeout_seconds = 10});
}

Tensor pattern(const sg::Shape& shape, int seed) {
  // The square keeps rows from being combinations of a few others, as those of a plain sine are.
  const Tensor place = sg::arange(shape.numel()).to(sg::float64) + 17.0 * seed + 1;
  return sg::sin(place * place * 0.37 + place * seed).to(sg::float32).view(shape);
}

std::int64_t floats_in(const Tensors& tensors) {
  std::int64_t floats = 0;
  for (const Tensor& tensor : tensors) floats += tensor.numel();
  return floats;
}

std::int64_t floats_held() { return sg::memory_stats().live_bytes / 4; }

std::int64_t extra_bytes_held(const std::function<void()>& work) {
  sg::reset_peak_memory_stats();
  const std::int64_t before = sg::memory_stats().live_bytes;
  work();
  return sg::memory_stats().peak_bytes - before;
}

int run_lesson(int argc, char** argv, const std::map<std::string, void (*)()>& problems,
               void (*measure)()) {
  // What a student prints just before a crash should still be seen.
  std::setvbuf(stdout, nullptr, _IONBF, 0);
  sg::set_num_threads(1);
  const std::string choice = argc > 1 ? argv[1] : "";
  try {
    if (choice == "--list") {
      for (const auto& [name, check] : problems) fmt::print("{}\n", name);
      return 0;
    }
    if (choice.empty() || choice == "--measure") measure();
    if (choice == "--measure") return 0;
    expect(choice.empty() || problems.contains(choice), "this lesson has no problem " + choice);
    for (const auto& [name, check] : problems)
      if (choice.empty() || choice == name) check();
  } catch (const std::exception& error) {
    fmt::print("{}\n", error.what());
    return 1;
  }
  fmt::print("passed\n");
  return 0;
}

}  // namespace course
