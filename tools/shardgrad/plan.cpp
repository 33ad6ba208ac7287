#include <cmath>
#include <nlohmann/json.hpp>
#include <sstream>

#include "charts.h"
#include "commands.h"
#include "estimates.h"
#include "search.h"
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

Json fields_of(const Estimate& cost, double memory) {
  return {
      {"state_bytes", whole(cost.state_bytes)},
      {"peak_bytes", whole(cost.peak_bytes)},
      {"sent_bytes", whole(cost.sent_bytes)},
      {"message_rounds", whole(cost.rounds)},
      {"step_seconds", cost.step_seconds ? Json(*cost.step_seconds) : Json()},
      {"fits", memory > 0 ? Json(cost.peak_bytes.value_or(cost.state_bytes) <= memory) : Json()}};
}

void print_choice(const Choice& choice, double memory) {
  const std::string peak = bytes_text(*choice.cost.peak_bytes);
  if (choice.fits) {
    fmt::print("The fastest layout that fits peaks at {}:\n  {}\n", peak, choice.flags);
  } else {
    fmt::print("No layout fits in {}; the smallest needs {}.\n", bytes_text(memory), peak);
  }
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
  samples::DecoderConfig model;
  std::int64_t context = 64;
  std::int64_t tp = 1;
  std::int64_t cp = 1;
  std::string policy = "full";
  std::string device;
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
      "Estimates each strategy's memory, traffic and step time, and finds the fastest that fits.",
      "  shardgrad plan --params 7e9 --ranks 8 --memory 80e9\n"
      "  shardgrad plan --init gpt2/ --context 1024 --batch 16 --ranks 4 --memory 24e9\n"
      "  shardgrad plan --layers 48 --width 1600 --context 1024 --vocab 50257 --batch 512 \\\n"
      "      --ranks 64 --precision bf16 --memory 80e9 --flops 400e12 --link-speed 50e9\n");
  flags.section("Model: a folder, a count, or a GPT's dimensions");
  flags.text("--init,--model", folder, "A Hugging Face model folder, or its config.json");
  flags.real("--params", setup.parameters, "Parameters", 1, 1e18);
  flags.real("--tokens", setup.tokens, "With --params: tokens per step, over all ranks", 1, 1e18);
  flags.choice("--arch", model.family, "As in train_gpt", {"gpt2", "llama"});
  flags.integer("--layers", model.layers, "Blocks");
  flags.integer("--heads", model.heads, "Attention heads");
  flags.integer("--kv-heads", model.kv_heads, "Heads of keys and values; by default all");
  flags.integer("--width", model.width, "Features per token");
  flags.integer("--context", context, "Tokens per sample");
  flags.integer("--vocab", model.vocab, "Token ids");
  flags.section("Training");
  flags.integer("--ranks", ranks, "Ranks");
  flags.integer("--shard-size", shard_size, "Of hsdp; by default 8, where that divides more ranks");
  flags.integer("--tp", tp, "Ranks that split each layer", 1, 1024);
  flags.integer("--cp", cp, "Ranks that split each sequence", 1, 1024);
  flags.toggle("--sequence-parallel", setup.sequence_parallel, "With --tp");
  flags.toggle("--offload", setup.offload, "The optimizer's state is on the host");
  flags.integer("--batch", batch, "Samples per step, over all ranks; by default one each");
  flags.integer("--accumulate", accumulate, "Microbatches");
  flags.toggle("--recompute", setup.recompute, "Gradient checkpointing per block");
  flags.choice("--recompute-policy", policy, "With --recompute", {"full", "selective"});
  flags.choice("--precision", precision, "Of products and activations", {"fp32", "bf16", "fp16"});
  flags.text("--bytes-per-param", bytes,
             "For weights, gradients and optimizer state; by default 4,4,8", "W,G,O");
  flags.section("Hardware, per rank");
  flags.choice("--device", device, "By default cuda if this machine has a card, or with --memory",
               {"cpu", "cuda"});
  flags.real("--memory", memory, "Bytes of device memory; it then finds the fastest layout", 1);
  flags.real("--host-speed", setup.host_speed, "Bytes per second of its memory, for --offload", 1);
  flags.real("--flops", setup.flops, "FLOP/s that a step really reaches", 1);
  flags.real("--link-speed", setup.link_speed, "Bytes per second", 1);
  flags.real("--link-latency", setup.link_latency, "Seconds for a round of messages");
  flags.toggle("--json", as_json, "Print an object keyed by strategy");
  if (const auto status = flags.parse(argc, argv)) return *status;

  const bool by_dimensions = flags.given("--layers") || flags.given("--width") ||
                             flags.given("--arch") || flags.given("--vocab") ||
                             (flags.given("--context") && folder.empty());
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
  if (by_dimensions) {
    require(!model.is_gpt2() || model.kv_heads == 0, "--kv-heads needs --arch llama");
    require(
        model.is_gpt2() || (model.width % model.heads == 0 && model.heads % model.key_heads() == 0),
        "--heads must divide --width, and --kv-heads must divide --heads");
    model.positions = context;
    setup.gpt.emplace(model);
  }
  setup.tp = real(tp);
  setup.cp = real(cp);
  setup.selective = policy == "selective";
  setup.on_cards = device.empty() ? memory > 0 || sg::cuda::is_available() : device == "cuda";
  require(setup.recompute || !setup.selective, "--recompute-policy needs --recompute");
  require(tp > 1 || !setup.sequence_parallel, "--sequence-parallel needs --tp");
  require(setup.gpt || tp * cp == 1, "--tp and --cp need a model's dimensions, and not --params");
  require(ranks % (tp * cp) == 0, "--tp {} times --cp {} does not divide the {} ranks", tp, cp,
          ranks);
  require(tp == 1 || setup.gpt->can_split(setup.tp),
          "--tp {} does not divide the heads and the hidden features", tp);
  if (setup.gpt) {
    require(!flags.given("--context") || real(context) <= setup.gpt->positions,
            "--context {} is more than the {} positions of {}", context, setup.gpt->positions,
            folder);
    setup.context = std::min(real(context), setup.gpt->positions);
    setup.parameters = setup.gpt->parameters();
    setup.tokens = setup.batch * setup.context;
  }

  Json plans;
  for (const std::string& strategy : strategies_for(setup))
    plans[strategy] = fields_of(estimate(strategy, setup), memory);
  std::optional<Choice> best;
  if (setup.gpt && memory > 0) {
    best = fastest_layout(setup, memory);
    best->flags += fmt::format(" --context {:.0f} --batch {:.0f} --precision {}", setup.context,
                               setup.batch, precision);
    // The search had to guess the hardware's speed.
    if (plans["ddp"]["step_seconds"].is_null()) best->cost.step_seconds.reset();
  }
  if (as_json) {
    if (best) {
      plans["best"] = fields_of(best->cost, memory);
      plans["best"]["flags"] = best->fits ? Json(best->flags) : Json();
    }
    fmt::print("{}\n", plans.dump(2));
    return 0;
  }
  if (setup.gpt)
    fmt::print("{} layers of width {}, context {}, vocabulary {}, batch {}\n", setup.gpt->layers,
               setup.gpt->width, setup.context, setup.gpt->vocab, setup.batch);
  print_table(plans, setup);
  if (best) print_choice(*best, memory);
  return 0;
}

}  // namespace tools
