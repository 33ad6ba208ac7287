#include "shardgrad/core/json.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <set>
#include <vector>

namespace shardgrad {
namespace {

/// The parser calls this for each piece of the text, and stops when a call returns false.
class JsonInspector final : public nlohmann::json::json_sax_t {
 public:
  explicit JsonInspector(const JsonLimits& limits) : limits_(limits) {}

  bool start_object(std::size_t /*size*/) override {
    if (std::ssize(open_) >= limits_.depth) return refuse("is nested too deeply");
    open_.emplace_back();
    return count_value();
  }
  bool end_object() override {
    open_.pop_back();
    return true;
  }
  bool start_array(std::size_t size) override { return start_object(size); }
  bool end_array() override { return end_object(); }
  bool key(std::string& name) override {
    return !limits_.unique_keys || open_.back().insert(name).second ||
           refuse(fmt::format("has the duplicate key '{}'", name));
  }
  bool null() override { return count_value(); }
  bool boolean(bool /*value*/) override { return count_value(); }
  bool number_integer(std::int64_t /*value*/) override { return count_value(); }
  bool number_unsigned(std::uint64_t /*value*/) override { return count_value(); }
  bool number_float(double /*value*/, const std::string& /*text*/) override {
    return count_value();
  }
  bool string(std::string& /*value*/) override { return count_value(); }
  bool binary(binary_t& /*value*/) override { return count_value(); }
  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    // The parser's reason stands between its error code and the bytes that it read last.
    std::string_view reason = error.what();
    reason = reason.substr(0, reason.find("; last read")).substr(reason.find(']') + 1);
    return refuse(fmt::format("is not valid JSON at byte {}:{:.200}", position, reason));
  }

  std::optional<std::string> fault;

 private:
  bool refuse(std::string reason) {
    fault = std::move(reason);
    return false;
  }
  bool count_value() {
    return ++values_ <= limits_.values ||
           refuse(fmt::format("has more than {} values", limits_.values));
  }

  JsonLimits limits_;
  std::vector<std::set<std::string>> open_;  // the keys so far of each open object or array
  std::int64_t values_ = 0;
};

}  // namespace

std::optional<std::string> find_json_fault(std::string_view text, const JsonLimits& limits) {
  JsonInspector inspector(limits);
  nlohmann::json::sax_parse(text, &inspector);
  return inspector.fault;
}

std::string detail::to_json_text(double number) { return nlohmann::json(number).dump(); }

std::string detail::to_json_text(const std::string& text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace shardgrad
