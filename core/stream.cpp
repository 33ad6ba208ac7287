#include "shardgrad/core/stream.h"

#include "shardgrad/core/rank.h"

namespace shardgrad::detail {

bool Event::reached() const {
  return !reached_.valid() ||
         reached_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void Event::wait() const {
  if (reached_.valid()) reached_.get();
}

Stream::Stream()
    : worker_([this, owner = this_rank()] {
        this_rank() = owner;
        serve();
      }) {}

Stream::~Stream() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_one();
  worker_.join();
}

Event Stream::submit(std::function<void()> task) {
  Item item{std::move(task), {}};
  Event event(item.done.get_future().share());
  {
    const std::scoped_lock lock(mutex_);
    queue_.push_back(std::move(item));
  }
  changed_.notify_one();
  return event;
}

void Stream::serve() {
  std::exception_ptr failure;
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return closing_ || !queue_.empty(); });
    if (queue_.empty()) return;
    Item item = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();

    try {
      if (!failure) item.task();
    } catch (...) {
      failure = std::current_exception();
    }
    item.task = nullptr;
    failure ? item.done.set_exception(failure) : item.done.set_value();
  }
}

}  // namespace shardgrad::detail
