// Llama and Qwen folders, in and out, against transformers.

#include "support/family_runs.h"

namespace {

using namespace support;
using nlohmann::json;
using testing::HasSubstr;

class Family : public testing::TestWithParam<std::string> {
 protected:
  std::string model = fixture("families/" + GetParam());
  const json& expected = transformers()[GetParam()];
  TemporaryFolder folder;
};

TEST_P(Family, TrainsAsInTransformersOnEveryLayout) {
  for (const char* layout :
       {"", "--strategy fsdp --ranks 3 --recompute", "--strategy dp --ranks 2", "--ranks 2 --tp 2",
        "--ranks 4 --tp 4", "--ranks 2 --pp 2 --accumulate 3",
        "--ranks 8 --tp 2 --pp 2 --strategy zero2"}) {
    SCOPED_TRACE(layout);
    expect_recorded_run(family_run(GetParam()) + words_of(layout), GetParam());
  }
  expect_recorded_run(
      family_run(GetParam()) + words_of("--precision bf16 --strategy fsdp --ranks 2"), GetParam(),
      0.03);
}

TEST_P(Family, GeneratesAsTransformersOnEveryLayout) {
  for (const char* layout : {"", "--ranks 4 --tp 2 --pp 2", "--ranks 4 --tp 4",
                             "--strategy fsdp --ranks 2", "--strategy dp --ranks 2"})
    EXPECT_EQ(generated(model, words_of(layout))["ids"], expected["greedy"]) << layout;
}

TEST_P(Family, AnUntrainedExportHasTheSameTensorsAndSettings) {
  train(family_run(GetParam()) + Words{"--export", folder.path()} +
        words_of("--steps 0 --export-dtype bf16 --ranks 8 --tp 2 --pp 2 --strategy fsdp"));
  sg::StateDict original;
  for (const auto& file : std::filesystem::directory_iterator(model)) {
    if (file.path().extension() == ".safetensors") original.merge(sg::load_safetensors(file));
  }
  const sg::StateDict exported = sg::load_safetensors(folder / "model.safetensors");
  ASSERT_EQ(exported.size(), original.size());
  for (const auto& [name, tensor] : original) EXPECT_TRUE(identical(exported.at(name), tensor));
  json config = json::parse(read_file(model + "/config.json"));
  config["torch_dtype"] = "bfloat16";
  EXPECT_EQ(json::parse(read_file(folder / "config.json")), config);
}

TEST_P(Family, ACheckpointResumesElsewhereAndGeneratesAsTheExport) {
  const Words command =
      family_run(GetParam()) +
      Words{"--save", folder / "run", "--resume", folder / "run", "--export", folder / "model"};
  train(command + words_of("--stop-after 5 --ranks 2 --tp 2"));
  train(command + words_of("--ranks 3 --strategy fsdp"));
  EXPECT_NEAR(validation_loss_of(reference_run() + Words{"--init", folder / "model"}),
              expected["val_loss"].get<double>(), 1e-4);
  EXPECT_EQ(json::parse(read_file(folder / "model/config.json"))["dtype"], "float32");
  EXPECT_EQ(generated(folder / "run")["ids"], generated(folder / "model")["ids"]);
}

INSTANTIATE_TEST_SUITE_P(Each, Family, testing::Values("llama", "qwen2", "qwen3"),
                         [](const auto& info) { return info.param; });

Words with_config(const TemporaryFolder& model) {
  return reference_run() + Words{"--init", model.path()};
}

TEST(ModelConfig, OlderNamesMeanTheSame) {
  json scaling = json::parse(read_file(fixture("families/llama/config.json")))["rope_parameters"];
  scaling.erase("rope_theta");
  const ChangedCopy llama(
      "families/llama", "config.json",
      {{"rope_parameters", {}}, {"rope_theta", 200}, {"rope_scaling", scaling}});
  EXPECT_NEAR(validation_loss_of(with_config(llama)),
              transformers()["llama"]["val_loss_before"].get<double>(), 1e-5);
  const ChangedCopy gpt2("gpt2", "config.json", json::parse(R"({
      "n_embd": null, "n_head": 7, "n_layer": null, "n_positions": null, "hidden_size": 14,
      "num_attention_heads": 2, "num_hidden_layers": 3, "max_position_embeddings": 19})"));
  EXPECT_NEAR(validation_loss_of(with_config(gpt2)), pytorch()["val_loss_before"].get<double>(),
              1e-5);
}

TEST(ModelConfig, WhatIsNotImplementedIsRefusedByName) {
  for (const auto& [patch, cause] : std::map<std::string, std::string>{
           {R"({"rope_parameters": {"rope_type": "yarn"}})", R"(rope_type is "yarn")"},
           {R"({"rope_scaling": {"type": "linear", "factor": 2}})", R"(type is "linear")"},
           {R"({"rope_scaling": {"rope_type": "llama3"}})", "rope_scaling: factor must be"},
           {R"({"rope_parameters": {"full_attention": {"rope_theta": 5}}})", "full_attention"},
           {R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
           {R"({"use_sliding_window": true})", "use_sliding_window"},
           {R"({"layer_types": ["full_attention", "sliding_attention"]})", "layer_types"},
           {R"({"hidden_act": "gelu"})", "hidden_act"},
           {R"({"quantization_config": {"bits": 4}})", "quantization_config"},
           {R"({"architectures": ["Qwen3ForSequenceClassification"]})", "architectures"},
           {R"({"model_type": "qwen3_moe"})", "qwen3_moe"},
           {R"({"num_key_value_heads": 3})", "num_key_value_heads 3 does not divide"},
           {R"({"num_key_value_heads": 2})", "k_proj.weight is [6, 16], but config.json needs"},
           {R"({"head_dim": 100000})", "q_proj.weight is [24, 16]"},
           {R"({"tie_word_embeddings": true})", "lm_head.weight differs"},
           {R"({"attention_bias": true})", "no tensor 'model.layers.0.self_attn.q_proj.bias'"}}) {
    expect_one_error(with_config(ChangedCopy("families/qwen3", "config.json", json::parse(patch))),
                     cause);
  }
  expect_one_error(family_run("qwen3") + words_of("--ranks 3 --tp 3"), "the 4 heads");
}

TEST(ModelConfig, ResumingWithOtherRotaryPositionsIsRefused) {
  const TemporaryFolder folder;
  train(family_run("qwen3") + Words{"--save", folder.path(), "--stop-after", "1"});
  const ChangedCopy other("families/qwen3", "config.json",
                          {{"rope_parameters", {{"rope_theta", 7}}}});
  expect_one_error(with_config(other) + Words{"--resume", folder.path()}, "rope_theta 500, not");
}

TEST(ModelExport, ThatOverflowsFloat16IsRefusedOnAllRanks) {
  const ChangedCopy model("families/qwen3", "config.json", json::object());
  sg::StateDict weights = sg::load_safetensors(model / "model.safetensors");
  weights["model.layers.0.self_attn.q_norm.weight"].fill_(1e5);
  sg::save_safetensors(model / "model.safetensors", weights);
  const TemporaryFolder folder;
  expect_one_error(with_config(model) + Words{"--export", folder.path()} +
                       words_of("--steps 0 --export-dtype fp16 --ranks 2 --strategy fsdp"),
                   "q_norm.weight has values that are too large for fp16");
  EXPECT_TRUE(is_empty(folder.path()));
}

TEST(ModelTokenizer, AMissingOneIsNeverPassedOverInSilence) {
  for (const Words& command : {reference_run(), family_run("llama")})
    EXPECT_THAT(run(command + Words{"--steps", "0"}).err, HasSubstr("text is read as bytes"));
  const TemporaryFolder folder;
  train(small_model() + words_of("--arch llama --vocab 1000 --steps 0") +
        Words{"--export", folder.path()});
  const Words command = small_model() + Words{"--init", folder.path()};
  expect_one_error(command, "has no tokenizer.json");
  expect_one_error(program("generate") + Words{"--init", folder.path()}, "has no tokenizer.json");
  EXPECT_EQ(run(command + words_of("--tokenizer bytes")).status, 0);
}

TEST(NewLlama, HasOneResultUnderDropoutOnEveryLayoutAndExports) {
  const TemporaryFolder folder;
  const Words command = small_model() + words_of("--arch llama --kv-heads 2 --dropout 0.2");
  const std::vector<json> alone = train(command + Words{"--export", folder.path()});
  EXPECT_LT(alone[5]["loss"], alone[0]["loss"]);
  for (const char* layout : {"--ranks 4 --tp 2 --strategy fsdp --recompute", "--ranks 4 --tp 4",
                             "--ranks 2 --pp 2 --accumulate 2"})
    expect_same_run(train(command + words_of(layout)), alone, 1e-4);
  EXPECT_NEAR(validation_loss_of(small_model() + Words{"--init", folder.path()}),
              alone.back()["val_loss"].get<double>(), 1e-6);
  expect_one_error(small_model() + words_of("--kv-heads 2"), "--kv-heads needs --arch llama");
  expect_one_error(command + words_of("--kv-heads 3"), "does not divide --heads 4");
  expect_one_error(command + words_of("--width 12"), "must be even");
}

TEST(Muon, FollowsPyTorchAndGivesOneResultOnEveryLayout) {
  const Words command = family_run("qwen3") + words_of("--optimizer muon");
  expect_recorded_run(command, "muon", 0.01);  // PyTorch orthogonalises in bf16
  const std::vector<json> alone = train(command);
  for (const char* layout :
       {"--ranks 3 --strategy zero1", "--ranks 4 --tp 2 --strategy fsdp", "--ranks 2 --pp 2"})
    expect_same_run(train(command + words_of(layout)), alone, 1e-4);
}

}  // namespace
