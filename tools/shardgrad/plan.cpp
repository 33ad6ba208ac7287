#include <cmath>
#include <nlohmann/json.hpp>
#include <sstream>

#include "charts.h"
#include "commands.h"
#include "estimates.h"
#include "training/require.h"

namespace tools {
namespace {

using Json = nlohmann::ordered_json;
using samples::require;

std::array<double, 3> bytes_in(const std::string& text) {
  std::array<double, 3> bytes{};
  std::array<char, 2> commas{};
  std::istringstream stream(text);
  stream >> bytes[0] >> commas[0] >> bytes[1] >> commas[1] >> bytes[2];
  require(!stream.fail() && stream.eof() && commas == std::array{',', ','} &&
              std::ranges::min(bytes) >= 0 && std::ranges::max(bytes) <= 1024,
          "--bytes-per-param: expected three numbers for weights, gradients and optimizer state, "
          "as in 2,2,12; got '{}'",
          text);
  return bytes;
}

Json whole(std::optional<double> bytes) {
  if (!bytes) return {};
  return *bytes < 0x1p62 ? Json(std::llround(*bytes)) : Json(*bytes);
}

void print_table(const Json& plans, const Setup& setup) {
  constexpr auto line = "{:10}{:>12}{:>18}{:>15}{:>12}{:>6}\n";
  const auto bytes = [](const Json& value) { return value.is_null() ? "-" : bytes_text(value); };
  fmt::print("{:.4g} parameters on {} ranks; memory and traffic are the busiest rank's\n",
             setup.parameters, setup.ranks);
  fmt::print(line, "strategy", "state", "with activations", "sent per step", "step", "fits");
  for (const auto& [name, plan] : plans.items()) {
    fmt::print(line, name, bytes(plan["state_bytes"]), bytes(plan["peak_bytes"]),
               bytes(plan["sent_bytes"]),
               plan["step_seconds"].is_null()
                   ? "-"
                   : fmt::format("{:.3g} s", plan["step_seconds"].get<double>()),
               plan["fits"].is_null() ? "-"
               : plan["fits"] == true ? "yes"
                                      : "no");
  }
  if (const auto [weights, gradients, optimizer] = setup.bytes_per_param;
      weights + gradients + optimizer < 16)
    fmt::print("With AdamW this library keeps 16 bytes a parameter, in 16-bit precision too.\n");
  if (!setup.gpt)
    fmt::print("Activations need a GPT's dimensions; here, what fits is the state alone.\n");
  if (plans["ddp"]["step_seconds"].is_null())
    fmt::print("A step time needs --flops and --link-speed, and with --params also --tokens.\n");
}

}  // namespace

int plan_command(int argc, char** argv) {
  Setup setup{};
  std::int64_t layers = 4;
  std::int64_t heads = 4;
  std::int64_t width = 128;
  std::int64_t context = 64;
  std::int64_t vocab = 256;
  std::int64_t batch = 0;
  std::int64_t accumulate = 1;
  std::int64_t ranks = 1;
  std::int64_t shard_size = 0;
  std::string folder;
  std::string precision = "fp32";
  std::string bytes = "4,4,8";
  double memory = 0;
  bool as_json = false;
  sg::training::CommandLine flags(
      "Estimates each strategy's memory, traffic and step time.",
      "  shardgrad plan --params 7e9 --ranks 8 --memory 80e9\n"
      "  shardgrad plan --init gpt2/ --context 1024 --batch 16 --ranks 4 --memory 24e9\n"
      "  shardgrad plan --layers 48 --width 1600 --context 1024 --vocab 50257 --batch 512 \\\n"
      "      --ranks 64 --precision bf16 --memory 80e9 --flops 400e12 --link-speed 50e9\n");
  flags.section("Model: a folder, a count, or a GPT's dimensions");
  flags.text("--init,--model", folder, "A Hugging Face model folder, or its config.json");
  flags.real("--params", setup.parameters, "Parameters", 1, 1e18);
  flags.real("--tokens", setup.tokens, "With --params: tokens per step, over all ranks", 1, 1e18);
  flags.integer("--layers", layers, "Blocks");
  flags.integer("--heads", heads, "Taken for train_gpt's sake; they change no estimate");
  flags.integer("--width", width, "Features per token");
  flags.integer("--context", context, "Tokens per sample");
  flags.integer("--vocab", vocab, "Token ids");
  flags.section("Training");
  flags.integer("--ranks", ranks, "Ranks");
  flags.integer("--shard-size", shard_size, "Of hsdp; by default 8, where that divides more ranks");
  flags.integer("--batch", batch, "Samples per step, over all ranks; by default one each");
  flags.integer("--accumulate", accumulate, "Microbatches");
  flags.toggle("--recompute", setup.recompute, "Gradient checkpointing per block");
  flags.choice("--precision", precision, "Of products and activations", {"fp32", "bf16", "fp16"});
  flags.text("--bytes-per-param", bytes,
             "For weights, gradients and optimizer state; by default 4,4,8", "W,G,O");
  flags.section("Hardware, per rank");
  flags.real("--memory", memory, "Bytes of device memory", 1);
  flags.real("--flops", setup.flops, "FLOP/s that a step really reaches", 1);
  flags.real("--link-speed", setup.link_speed, "Bytes per second", 1);
  flags.real("--link-latency", setup.link_latency, "Seconds for a round of messages");
  flags.toggle("--json", as_json, "Print an object keyed by strategy");
  if (const auto status = flags.parse(argc, argv)) return *status;

  const bool by_dimensions = flags.given("--layers") || flags.given("--width") ||
                             flags.given("--vocab") || (flags.given("--context") && folder.empty());
  require(std::ranges::count(std::array{!folder.empty(), flags.given("--params"), by_dimensions},
                             true) == 1,
          "give one of --init, --params, or a GPT's --layers, --width, --context and --vocab");
  if (shard_size == 0 && ranks > 8 && ranks % 8 == 0) shard_size = 8;
  require(shard_size == 0 || ranks % shard_size == 0,
          "--shard-size {} does not divide the {} ranks", shard_size, ranks);
  const auto real = [](std::int64_t count) { return static_cast<double>(count); };
  setup.ranks = real(ranks);
  setup.shard_size = real(shard_size);
  setup.bytes_per_param = bytes_in(bytes);
  setup.half = precision != "fp32" && setup.bytes_per_param[0] > 2;
  setup.batch = real(batch > 0 ? batch : ranks);
  setup.accumulate = real(accumulate);
  if (!folder.empty()) setup.gpt = read_decoder_shape(folder);
  if (by_dimensions)
    setup.gpt = gpt2_shape(real(layers), real(width), real(4 * width), real(context), real(vocab));
  if (setup.gpt) {
    require(!flags.given("--context") || real(context) <= setup.gpt->positions,
            "--context {} is more than the {} positions of {}", context, setup.gpt->positions,
            folder);
    setup.context = std::min(real(context), setup.gpt->positions);
    setup.parameters = setup.gpt->parameters();
    setup.tokens = setup.batch * setup.context;
  }

  Json plans;
  for (const std::string strategy : {"dp", "ddp", "zero1", "zero2", "fsdp", "hsdp"}) {
    if (strategy == "hsdp" && shard_size == 0) continue;
    const Estimate cost = estimate(strategy, setup);
    plans[strategy] = {
        {"state_bytes", whole(cost.state_bytes)},
        {"peak_bytes", whole(cost.peak_bytes)},
        {"sent_bytes", whole(cost.sent_bytes)},
        {"message_rounds", whole(cost.rounds)},
        {"step_seconds", cost.step_seconds ? Json(*cost.step_seconds) : Json()},
        {"fits", memory > 0 ? Json(cost.peak_bytes.value_or(cost.state_bytes) <= memory) : Json()}};
  }
  if (setup.gpt && !as_json)
    fmt::print("{} layers of width {}, context {}, vocabulary {}, batch {}\n", setup.gpt->layers,
               setup.gpt->width, setup.context, setup.gpt->vocab, setup.batch);
  as_json ? fmt::print("{}\n", plans.dump(2)) : print_table(plans, setup);
  return 0;
}

}  // namespace tools
