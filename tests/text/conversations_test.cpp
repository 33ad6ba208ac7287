// Conversations against transformers' apply_chat_template, and what is refused.

#include "text/conversations.h"

#include "folders.h"

namespace {

using namespace support;
using nlohmann::json;
using samples::ChatTemplate;
using samples::Conversations;
using Ids = std::vector<std::int64_t>;

class Chats : public testing::Test {
 protected:
  void choose(const std::string& name) {
    answers = expected["templates"][name];
    folder.write("tokenizer.json", text_fixture(answers["tokenizer"]));
    folder.write("tokenizer_config.json", answers["config"]);
  }
  Conversations read(const std::string& text, std::int64_t context = 1000) const {
    write_file(folder / "chats.jsonl", text);
    return {{folder / "chats.jsonl"}, folder.load(), folder.path(), context};
  }
  std::string lines(const std::string& end = "\n") const {
    std::string text;
    for (const json& line : expected["lines"]) text += line.dump() + end;
    return text;
  }
  ChatTemplate chat_template() const { return {folder.path(), folder.load()}; }

  json expected = text_fixture("expected_chats");
  json answers;
  TokenizerFolder folder{"qwen"};
};

TEST_F(Chats, GetTheIdsAndTheTargetsOfTransformers) {
  for (const auto& entry : expected["templates"].items()) {
    SCOPED_TRACE(entry.key());
    choose(entry.key());
    const Conversations chats = read(lines());
    ASSERT_EQ(chats.size(), answers["samples"].size());
    for (std::int64_t i = 0; i < chats.size(); ++i) {
      const auto [inputs, targets] = chats.samples(i, i + 1).get({0});
      EXPECT_EQ(inputs.to_vector<std::int64_t>(), answers["samples"][i][0].get<Ids>()) << i;
      EXPECT_EQ(targets.to_vector<std::int64_t>(), answers["samples"][i][1].get<Ids>()) << i;
    }
    EXPECT_EQ(json(chat_template().prompt(" who?\n")), answers["prompt"]);
    EXPECT_EQ(chat_template().end_of_turn(), folder.load().end_of_text());
  }
}

TEST_F(Chats, AreCutToTheContextAndPaddedToTheLongest) {
  choose("plain");
  const json& whole = answers["samples"];
  const std::int64_t context = std::ssize(whole[0][0]);
  const Conversations chats = read(lines(), context);
  std::int64_t longer = 0;
  std::int64_t bare = 0;
  for (const json& sample : whole) {
    Ids targets = sample[1];
    longer += std::ssize(targets) > context ? 1 : 0;
    targets.resize(context, Conversations::ignored);
    bare += std::ranges::max(targets) < 0 ? 1 : 0;
  }
  EXPECT_EQ(chats.cut(), longer);
  EXPECT_EQ(chats.without_targets(), bare);
  EXPECT_GT(bare, 0);
  EXPECT_EQ(chats.largest_id(), chat_template().end_of_turn());

  const auto [inputs, targets] = chats.samples(0, chats.size()).get({7, 1});
  ASSERT_EQ(inputs.shape(), (sg::Shape{2, context}));
  Ids padded = whole[7][1];
  padded.resize(context, Conversations::ignored);
  EXPECT_EQ(targets.select(0, 0).to_vector<std::int64_t>(), padded);
  const auto trimmed = [&](std::int64_t row) {
    return samples::without_padding(inputs.slice(0, row, row + 1), targets.slice(0, row, row + 1));
  };
  EXPECT_EQ(trimmed(0).first.to_vector<std::int64_t>(), whole[7][0].get<Ids>());
  EXPECT_EQ(trimmed(1).second.to_vector<std::int64_t>(), Ids{Conversations::ignored});
}

TEST_F(Chats, MayHaveBlankLinesAndBeSavedOnWindows) {
  choose("plain");
  const std::uint32_t clean = read(lines()).checksum();
  EXPECT_EQ(read("\xEF\xBB\xBF\r\n" + lines("\r\n \r\n")).checksum(), clean);
  EXPECT_NE(read(lines() + lines()).checksum(), clean);
}

TEST_F(Chats, NeedNoTemplateForPairs) {
  const std::string pair = R"({"prompt": "ab", "completion": "cd"})";
  EXPECT_EQ(read(pair).largest_id(), folder.load().end_of_text());
  const Conversations on_bytes({folder / "chats.jsonl"}, {}, "", 8);
  EXPECT_EQ(on_bytes.samples(0, 1).get({0}).second.to_vector<std::int64_t>(),
            (Ids{Conversations::ignored, 'c', 'd'}));
  EXPECT_TRUE(fails_with([&] { read(lines()); }, {"has no chat template"}));
}

TEST_F(Chats, ABadLineIsNamed) {
  choose("plain");
  const std::map<std::string, std::string> causes{
      {R"({"messages": [)", "JSON"},
      {"[]", "not a JSON object"},
      {R"({"text": "a"})", "neither"},
      {R"({"messages": "a"})", "not a list"},
      {R"({"messages": [{"role": "tool", "content": "a"}]})", "role \"tool\""},
      {R"({"messages": [{"role": "assistant", "content": ["a"]}]})", "content"},
      {R"({"messages": [{"role": "assistant", "content": "", "tool_calls": [1]}]})", "tool_calls"},
      {R"({"messages": [{"role": "user", "content": "a"}]})", "no assistant turn"},
      {R"({"prompt": "a", "completion": "b", "tools": [1]})", "tools"},
      {R"({"messages": [{"role": "assistant", "content": "a", "weight": 0}]})", "weight"},
      {R"({"system": "a", "messages": [{"role": "assistant", "content": "a"}]})", "has system"},
      {R"({"prompt": "", "completion": ""})", "nothing to learn"},
      {R"({"prompt": "a", "completion": 1})", "two strings"}};
  for (const auto& [line, cause] : causes) {
    const std::string text = expected["lines"][0].dump() + "\r\n\n" + line;
    EXPECT_TRUE(fails_with([&] { read(text); }, {"chats.jsonl line 3", cause})) << line;
  }
}

TEST_F(Chats, TheTemplateIsFoundWhereTransformersLooks) {
  choose("plain");
  const std::string text = answers["config"]["chat_template"];
  folder.write(
      "tokenizer_config.json",
      {{"chat_template",
        {{{"name", "tool_use"}, {"template", "x"}}, {{"name", "default"}, {"template", text}}}}});
  EXPECT_EQ(json(chat_template().prompt(" who?\n")), answers["prompt"]);

  folder.write("tokenizer_config.json", {{"chat_template", "x"}});
  write_file(folder / "chat_template.jinja", text);
  EXPECT_EQ(json(chat_template().prompt(" who?\n")), answers["prompt"]);
}

TEST_F(Chats, ATemplateThatOnlyLooksKnownIsRefused) {
  const std::vector<std::array<std::string, 3>> changes{
      {"plain", "~ '\\n'", "~ ': '"},
      {"plain", "m['content']", "m['content'] | upper"},
      {"plain", "m['content']", "m['content'] | trim"},  // of the assistant's words alone
      {"plain", "in messages", "in messages[::-1]"},
      {"plain", "in messages", "in messages if m.content"},
      {"plain", "{% endfor %}", "{% if loop.index == 9 %}!{% endif %}{% endfor %}"},
      {"plain", "{% endfor %}", "{% if 'x' in m.content %}!{% endif %}{% endfor %}"},
      {"plain", "{% endfor %}", "\n{% endfor %}"},
      {"plain", "{% endfor %}", "{% endfor %}{{ eos_token }}"},
      {"plain", "{% endfor %}", "{% endfor"},
      {"plain", "<|im_start|>assistant", "<|im_start|>model"},
      {"thinking", "loop.last or idea", "idea"},
      {"dated", "messages[1:]", "messages"}};
  for (const auto& [name, before, after] : changes) {
    choose(name);
    std::string text = answers["config"]["chat_template"];
    write_file(folder / "chat_template.jinja",
               text.replace(text.find(before), before.size(), after));
    EXPECT_TRUE(fails_with([&] { chat_template(); }, {"chat_template.jinja is neither ChatML"}))
        << after;
  }
}

TEST_F(Chats, TheMarksMustBeTokens) {
  choose("plain");
  folder.write("tokenizer.json", text_fixture("gpt2"));
  EXPECT_TRUE(fails_with([&] { chat_template(); }, {"needs <|im_start|> as an added token"}));
}

}  // namespace
