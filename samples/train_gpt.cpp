// Trains or fine-tunes GPT-2, Llama or Qwen on text or conversations, under any layout.

#include "hugging_face/peft.h"
#include "models/saved_decoder.h"
#include "text/conversations.h"
#include "text/generate.h"
#include "text/gpt_data.h"
#include "training/architecture.h"

namespace samples {
namespace {

/// Matrices get weight decay, and biases and norms do not. With --optimizer muon, Muon updates the
/// blocks' matrices, and AdamW everything else.
std::unique_ptr<sg::optim::Optimizer> make_optimizer(const Decoder& model, const GptFlags& flags) {
  const bool with_muon = flags.optimizer == "muon";
  std::vector<sg::Tensor> orthogonalised;
  std::vector<sg::Tensor> decayed;
  std::vector<sg::Tensor> plain;
  for (const auto& [name, parameter] : model.named_parameters()) {
    if (!parameter.requires_grad()) continue;
    const bool in_block = name.starts_with("blocks.") || name.starts_with("layers.");
    (parameter.dim() < 2     ? plain
     : with_muon && in_block ? orthogonalised
                             : decayed)
        .push_back(parameter);
  }
  const auto adam = [&](double weight_decay) {
    return sg::optim::AdamOptions{
        .lr = flags.lr, .betas = {flags.beta1, flags.beta2}, .weight_decay = weight_decay};
  };
  if (!with_muon) {
    auto adamw = std::make_unique<sg::optim::AdamW>(decayed, adam(flags.weight_decay));
    if (!plain.empty()) adamw->add_param_group(plain, adam(0));
    return adamw;
  }
  auto muon = std::make_unique<sg::optim::Muon>(
      orthogonalised,
      sg::optim::MuonOptions{
          .lr = flags.lr, .weight_decay = flags.weight_decay, .adjust_lr = "match_rms_adamw"});
  if (!decayed.empty()) muon->add_adamw_group(decayed, adam(flags.weight_decay));
  if (!plain.empty()) muon->add_adamw_group(plain, adam(0));
  return muon;
}

/// Returns the summed loss of the answers' tokens and their number. The trainer then takes the mean
/// over all those tokens, however many each microbatch has.
sg::training::Total loss_on_answers(const DistributedDecoder& model, const sg::dist::Batch& batch) {
  const auto [inputs, targets] = without_padding(batch.inputs, batch.targets);
  // `Reduction::sum` needs one matrix product fewer than `none`. But DataParallel averages a scalar
  // over its replicas, which would be wrong for a sum.
  const auto reduction = model.layout().strategy == "dp" ? sg::Reduction::none : sg::Reduction::sum;
  return {model(inputs, targets, reduction).sum(), (targets >= 0).sum()};
}

/// Exports the adapter and the model, as the flags ask. The adapter is written first, because it is
/// smaller and so more likely to fit on the disk.
void write_weights(const GptSetup& setup, const DistributedDecoder& model) {
  const GptFlags& flags = setup.flags;
  std::exception_ptr failure;
  try {
    if (!flags.export_adapter.empty()) {
      const std::string base = flags.init.empty() ? "" : std::filesystem::absolute(flags.init);
      hugging_face::save_adapter(flags.export_adapter, *model,
                                 hugging_face::adapter_config_text(*setup.lora, setup.model, base),
                                 model.world());
    }
  } catch (const std::exception&) {
    // Only rank 0 fails, and it must still join the export's collectives below.
    failure = std::current_exception();
  }
  if (!flags.export_to.empty()) setup.model_export().write(*model, model.world());
  if (failure) std::rethrow_exception(failure);
}

std::string make_sample(const GptSetup& setup, const GptData& data,
                        const DistributedDecoder& model) {
  const GenerateOptions options{.tokens = setup.flags.sample,
                                .context = setup.context,
                                .vocab = drawable_ids(setup.model, setup.tokenizer),
                                .end_ids = data.end_ids,
                                .seconds = setup.flags.given("--sample") ? 1e9 : 3};
  std::vector<std::int64_t> ids = data.opening;
  std::ranges::copy(generate(model, ids, options).ids, std::back_inserter(ids));
  return setup.tokenizer.decode(ids);
}

void train(const GptFlags& flags, sg::dist::ProcessGroup& world) {
  const GptSetup setup(flags);
  const GptData data = GptData::read(setup, world.rank() == 0);
  if (world.rank() == 0) setup.prepare_run();

  const sg::training::Layout& layout = flags.training.layout;
  const DistributedDecoder model = distribute_decoder(layout, world, setup.model, setup.lora);
  if (!flags.init.empty()) hugging_face::load_weights(flags.init, *model);
  if (!flags.adapter.empty()) hugging_face::load_adapter(flags.adapter, *model);
  const auto optimizer = make_optimizer(*model, flags);

  sg::training::Task task{
      .data = data.training,
      .validation = data.validation,
      .steps = flags.steps,
      .shuffle = !flags.no_shuffle,
      .endless = true,
      .padded = flags.is_chat(),
      .clip = flags.clip,
      .schedule = sg::optim::warmup_cosine(flags.warmup, flags.steps, flags.min_lr),
      .data_id = data.id};
  if (flags.is_chat()) {
    task.loss = [&](const sg::dist::Batch& batch) { return loss_on_answers(model, batch); };
  } else {
    task.loss = [&](const sg::dist::Batch& batch) { return model(batch.inputs, batch.targets); };
    task.speed_in = {"tokens", setup.context};
    task.activation_bytes = setup.model.activations() *
                            static_cast<double>(setup.context * element_size(layout.dtype()));
  }
  if (!(flags.export_to + flags.export_adapter).empty())
    task.write_weights = [&] { write_weights(setup, model); };
  sg::training::Trainer trainer(model, *optimizer, flags.training, task);
  const Architecture architecture{setup.model.heads};
  const DecoderNotes notes{setup.model, setup.lora, setup.tokenizer_source(),
                           flags.init.empty() ? std::nullopt : fingerprint_of_base(*model)};
  trainer.checkpoints().add("architecture", architecture);
  trainer.checkpoints().add("notes", notes, sg::dist::Spread::replicated);
  if (!trainer.fit()) return;

  const bool can_be_read = setup.on_bytes() || !setup.tokenizer.is_bytes();
  if (flags.steps > 0 && flags.sample > 0 && can_be_read && !data.opening.empty())
    trainer.say("\n" + make_sample(setup, data, model));
}

}  // namespace
}  // namespace samples

int main(int argc, char** argv) {
  samples::GptFlags flags;
  if (const auto status = flags.parse(argc, argv)) return *status;
  return flags.training.run([&](sg::dist::ProcessGroup& world) { samples::train(flags, world); });
}
