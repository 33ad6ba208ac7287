#include "shardgrad/distributed/training/saver.h"

#include "shardgrad/distributed/launching/late_failure.h"
#include "shardgrad/distributed/state/verdict.h"

namespace shardgrad::detail {

Saver::Saver(const dist::ProcessGroup& world, const training::Settings& settings, Warn warn)
    : world_(world),
      folder_(settings.save),
      warn_(std::move(warn)),
      checkpoints_(world,
                   {.keep = static_cast<int>(settings.keep), .compress = settings.compress}) {}

bool Saver::attempt(const std::function<void()>& write) {
  const std::string error = Verdict(world_, "whether an output was written", [&] {
                              write();
                              return nullptr;
                            }).error();
  if (!error.empty() && world_.rank() == 0) {
    warn_(error);
    fail_at_end(error);
  }
  return error.empty();
}

bool Saver::save(std::int64_t step, bool best) {
  finish_background_save();
  return attempt([&] { checkpoints_.save(folder_, step, {.best = best}); });
}

bool Saver::finish_background_save() {
  confirm(true);
  return !std::exchange(writing_, false) || attempt([&] { checkpoints_.wait(); });
}

void Saver::save_in_background(std::int64_t step, bool best) {
  const std::shared_future<bool> answer = confirmation_.emplace().get_future();
  checkpoints_.save_async(folder_, step, {.best = best, .confirm = [=] { return answer.get(); }});
  writing_ = true;
}

void Saver::confirm(bool weights_are_sound) {
  if (confirmation_) confirmation_->set_value(weights_are_sound);
  confirmation_.reset();
}

}  // namespace shardgrad::detail
