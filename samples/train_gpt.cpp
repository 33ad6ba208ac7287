// Trains GPT-2 on text, under any layout.

#include "models/hugging_face.h"
#include "models/saved_gpt.h"
#include "text/corpus.h"
#include "text/generate.h"
#include "text/gpt_flags.h"
#include "training/architecture.h"

namespace samples {
namespace {

/// Weight decay is for matrices, and not for biases and norms.
std::vector<sg::Tensor> parameters_where(const Gpt& model, bool decayed) {
  std::vector<sg::Tensor> chosen = model.parameters();
  std::erase_if(chosen,
                [&](const sg::Tensor& parameter) { return (parameter.dim() >= 2) != decayed; });
  return chosen;
}

void train(GptFlags flags, sg::dist::ProcessGroup& world) {
  const Tokenizer tokenizer = flags.load_tokenizer();
  flags.resolve_model(tokenizer);
  const Corpus corpus(flags.data, flags.data_format, tokenizer);
  const auto [training, validation] = flags.datasets(corpus);
  const std::string data_id = world.rank() == 0 ? flags.survey(corpus) : "";
  if (world.rank() == 0) flags.prepare_run();

  const auto model = sg::training::distribute<Gpt>(flags.training.layout, world, flags.model);
  const Gpt& gpt = *model;
  if (!flags.init.empty()) hugging_face::load_weights(flags.init, gpt);

  sg::optim::AdamOptions adam{
      .lr = flags.lr, .betas = {flags.beta1, flags.beta2}, .weight_decay = flags.weight_decay};
  sg::optim::AdamW optimizer(parameters_where(gpt, true), adam);
  adam.weight_decay = 0;
  optimizer.add_param_group(parameters_where(gpt, false), adam);

  sg::training::Task task{
      .data = training,
      .validation = validation,
      .loss = [&](const sg::dist::Batch& batch) { return model(batch.inputs, batch.targets); },
      .steps = flags.steps,
      .shuffle = !flags.no_shuffle,
      .endless = true,
      .clip = flags.clip,
      .schedule = sg::optim::warmup_cosine(flags.warmup, flags.steps, flags.min_lr),
      .speed_in = {"tokens", flags.context},
      .data_id = data_id,
      .activation_bytes =
          flags.model.activations() *
          static_cast<double>(flags.context * element_size(flags.training.layout.dtype()))};
  if (!flags.export_to.empty())
    task.write_weights = [&] { hugging_face::save(flags.export_to, gpt, tokenizer, world); };
  sg::training::Trainer trainer(model, optimizer, flags.training, task);
  const Architecture architecture{flags.model.heads};
  const GptNotes notes{flags.model.norm_eps, flags.tokenizer_source()};
  trainer.checkpoints().add("architecture", architecture);
  trainer.checkpoints().add("notes", notes, sg::dist::Spread::replicated);
  if (!trainer.fit()) return;

  if (flags.steps > 0 && flags.sample > 0 && (flags.on_bytes() || !tokenizer.is_bytes())) {
    const auto text = generate(model, corpus.tokens(0, 1).to_vector<std::int64_t>(),
                               {.tokens = flags.sample,
                                .context = flags.context,
                                .vocab = tokenizer.vocab(),
                                .seconds = flags.sample_seconds});
    trainer.say("\n" + tokenizer.decode(text));
  }
}

}  // namespace
}  // namespace samples

int main(int argc, char** argv) {
  samples::GptFlags flags;
  if (const auto status = flags.parse(argc, argv)) return *status;
  return flags.training.run([&](sg::dist::ProcessGroup& world) { samples::train(flags, world); });
}
