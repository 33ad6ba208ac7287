#include "text/gpt_flags.h"

namespace samples {

std::optional<int> GptFlags::parse(int argc, char** argv) {
  sg::training::CommandLine flags(
      "Trains or fine-tunes GPT-2, Llama or Qwen, on text or conversations.",
      "  train_gpt --data book.txt\n"
      "  train_gpt --data notes/ --strategy fsdp --ranks 2 --export model/\n"
      "  train_gpt --data book.txt --init gpt2/ --tokenizer gpt2 --context 128 --lr "
      "3e-5 --min-lr 0\n"
      "  train_gpt --data chats.jsonl --data-format chat --init qwen/ --context 1024 --lora-rank "
      "16 "
      "--export-adapter tuned/\n"
      "  mpirun -n 4 train_gpt --data book.txt --strategy ddp --precision bf16\n");
  flags.section("Data");
  flags.list("--data", data, "Files or folders, of text, ids or conversations");
  flags.require("--data");
  flags.choice("--tokenizer", tokenizer,
               "model, or gpt2, is that of the --init folder. That is the default for Llama, Qwen "
               "and conversations, and otherwise bytes",
               {"bytes", "model", "gpt2"});
  flags.choice(
      "--data-format", data_format,
      "text is decoded, with Unix line ends; chat is JSON Lines of conversations; the others "
      "are raw ids. A .npy or llm.c's file needs none",
      {"text", "chat", "bytes", "uint16", "int32"});
  flags.real("--val-fraction", val_fraction, "The share at the end that is held out", 0, 1);
  flags.integer("--context", context, "Tokens per sample");
  flags.toggle("--no-shuffle", no_shuffle, "Take the samples in order");
  flags.section("Model");
  flags.choice("--arch", model.family, "llama has RMSNorm, rotary positions, SwiGLU and no biases",
               {"gpt2", "llama"});
  flags.integer("--layers", model.layers, "Blocks", 1, 1 << 16);
  flags.integer("--heads", model.heads, "Attention heads; they must divide the width");
  flags.integer("--kv-heads", model.kv_heads,
                "Heads of keys and values, for llama; by default all");
  flags.integer("--width", model.width, "Features per token");
  flags.integer("--vocab", model.vocab, "Ids, for files of raw ids", 1, 1 << 24);
  flags.real("--dropout", model.dropout, "Probability", 0, 1);
  flags.toggle("--half-residual", half_residual,
               "Keep the residual stream in the 16 bits of --precision too");
  flags.text("--init", init,
             "Start from this Hugging Face model folder, which sets the architecture");
  flags.text("--export", export_to, "Write such a folder at the end");
  flags.choice("--export-dtype", export_dtype, "Of its weights", {"fp32", "bf16", "fp16"});
  flags.integer("--sample", sample, "Tokens to generate at the end; by default it stops after 3 s",
                0);
  flags.section("LoRA");
  flags.integer("--lora-rank", lora_rank, "Freeze the model, and train adapters of this rank", 0,
                1 << 16);
  flags.real("--lora-alpha", lora_alpha, "Their scale is alpha / rank; by default twice the rank");
  flags.real("--lora-dropout", lora_dropout, "Of their inputs", 0, 1);
  flags.list("--lora-targets", lora_targets,
             "Such as q_proj; by default every projection of a block", "NAME");
  flags.text("--adapter", adapter, "Go on from peft's folder, which sets rank, alpha and targets");
  flags.text("--export-adapter", export_adapter,
             "Write such a folder; --export merges the adapters");
  flags.section("Optimizer");
  flags.choice("--optimizer", optimizer,
               "muon is for the blocks' matrices, with AdamW for the rest", {"adamw", "muon"});
  flags.integer("--steps", steps, "Updates; with 0, only validate", 0);
  flags.integer("--warmup", warmup, "Steps over which the rate rises", 0);
  flags.real("--lr", lr, "The rate after the warm-up");
  flags.real("--min-lr", min_lr, "The rate at the end of the cosine");
  flags.real("--beta1", beta1, "Decay of AdamW's mean of the gradient", 0, 1);
  flags.real("--beta2", beta2, "Decay of its square's mean", 0, 1);
  flags.real("--weight-decay", weight_decay, "For tensors of two or more dimensions");
  flags.real("--clip", clip, "Limit of the global gradient norm; 0 for none");
  flags.add(training);

  const std::optional<int> status = flags.parse(argc, argv);
  for (const char* flag :
       {"--vocab", "--context", "--data-format", "--sample", "--arch", "--kv-heads", "--dropout",
        "--lora-alpha", "--lora-targets", "--lora-dropout", "--export-adapter"}) {
    if (flags.given(flag)) given_flags.insert(flag);
  }
  return status;
}

}  // namespace samples
