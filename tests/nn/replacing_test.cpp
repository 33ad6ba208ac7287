// Assigning to the handle that a module keeps for a child replaces that child.

#include "support/checks.h"

namespace {

using namespace support;
namespace nn = sg::nn;
using Layer = nn::Handle<nn::Linear>;

/// Every way in which a module keeps a child.
struct Keeper : nn::Module {
  Keeper() {
    assigned = add<nn::Linear>("assigned", 1, 1);
    add_module("registered", registered);
    const Layer local = add<nn::Linear>("copied", 1, 1);
    copied = local;
    for (const char* name : {"first", "second", "third"})
      vector.push_back(add<nn::Linear>(name, 1, 1));
  }
  sg::Tensor forward(const sg::Tensor& x) const { return head(x); }

  Layer head = add<nn::Linear>("head", 4, 2);
  Layer alias = add_module("alias", head);
  Layer assigned = std::shared_ptr<nn::Linear>();
  Layer registered = nn::make<nn::Linear>(1, 1);
  std::optional<Layer> copied;
  std::vector<Layer> vector;
  nn::Handle<nn::ModuleList<nn::Linear>> list = add<nn::ModuleList<nn::Linear>>("list", 2, 1, 1);
};

/// The outputs of the layer with this path, as the state dict has it.
std::int64_t outputs_of(const nn::Module& model, const std::string& path) {
  return model.state_dict().at(path + ".weight").size(0);
}

TEST(Replacing, ANewHeadIsTrainedSavedAndPrinted) {
  const auto model = nn::make<Keeper>();
  model->head = nn::make<nn::Linear>(4, 3);
  EXPECT_EQ(model->head->path(), "head");
  EXPECT_EQ(outputs_of(*model, "head"), 3);
  EXPECT_EQ(outputs_of(*model, "alias"), 2);
  EXPECT_THAT(to_string(*model),
              testing::HasSubstr("(head): Linear(in_features=4, out_features=3"));

  const sg::Tensor before = model->head->bias.detach().clone();
  model(sg::ones({4})).sum().backward();
  sg::optim::SGD(model.parameters(), {.lr = 1}).step();
  EXPECT_TRUE(close(model->head->bias, before - 1));
}

TEST(Replacing, WorksHoweverTheHandleIsKeptAndMoreThanOnce) {
  const auto model = nn::make<Keeper>();
  model->list->append(nn::make<nn::Linear>(1, 1));
  const std::map<std::string, Layer*> handles{
      {"alias", &model->alias},           {"assigned", &model->assigned},
      {"registered", &model->registered}, {"copied", &*model->copied},
      {"second", &model->vector[1]},      {"list.0", &(*model->list)[0]},
      {"list.2", &(*model->list)[-1]}};
  for (const auto& [path, handle] : handles) {
    for (const std::int64_t outputs : {5, 6}) {
      *handle = nn::make<nn::Linear>(1, outputs);
      EXPECT_EQ(outputs_of(*model, path), outputs) << path;
      EXPECT_EQ((*handle)->path(), path);
    }
  }
  EXPECT_EQ(outputs_of(*model, "head"), 2);
}

TEST(Replacing, ACopyOfAHandleIsOnlyAVariable) {
  const auto model = nn::make<Keeper>();
  const auto children = model->named_children();
  Layer layer = model->head;
  layer = model->assigned;
  layer = model->list->append(nn::make<nn::Linear>(1, 7));
  layer = nn::make<nn::Linear>(1, 8);
  std::vector<Layer> copies = model->vector;
  copies[0] = layer;
  model->vector.erase(model->vector.begin());
  EXPECT_EQ(model->named_children(), children);
  EXPECT_EQ(outputs_of(*model, "list.2"), 7);

  model->vector[0] = layer;
  EXPECT_EQ(outputs_of(*model, "second"), 8);
}

struct TwoHeads : nn::Module {
  Layer first = add<nn::Linear>("first", 1, 1);
  Layer second = add<nn::Linear>("second", 1, 2);
  Layer active = first;
};

TEST(Replacing, AMemberThatSelectsAmongChildrenReplacesNone) {
  const auto model = nn::make<TwoHeads>();
  const auto children = model->named_children();
  model->active = model->second;
  model->active = nn::make<nn::Linear>(1, 3);
  EXPECT_EQ(model->named_children(), children);
}

TEST(Replacing, MembersCanBeSwappedOrMovedFromFirst) {
  const auto model = nn::make<Keeper>();
  std::swap(model->head, model->assigned);
  EXPECT_EQ(outputs_of(*model, "head"), 1);
  EXPECT_EQ(outputs_of(*model, "assigned"), 2);
  const Layer old = std::move(model->head);
  model->head = nn::make<nn::Linear>(4, 9);
  EXPECT_EQ(outputs_of(*model, "head"), 9);
}

struct Linked : nn::Module {
  nn::Handle<nn::Module> next = add<nn::Module>("next");
};

TEST(Replacing, AModuleCannotBecomeItsOwnChild) {
  const auto model = nn::make<Linked>();
  EXPECT_TRUE(fails_with([&] { model->next = std::shared_ptr<nn::Module>(model.shared()); },
                         {"'next' would contain itself"}));
}

struct Uncopyable {
  std::vector<std::unique_ptr<int>> parts;
};

struct TakesAnything : virtual nn::Module {
  static auto forward(const Uncopyable& first, auto& second) {
    second.parts.push_back(nullptr);
    return first.parts.size() + second.parts.size();
  }
};

TEST(Calling, AHandleNeverCopiesArgumentsForAPlainModule) {
  Uncopyable argument;
  EXPECT_EQ(nn::make<TakesAnything>()(argument, argument), 2);
}

}  // namespace
