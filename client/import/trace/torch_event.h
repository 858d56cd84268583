// PyTorch's (Kineto's) events in planetrace's own vocabulary.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "client/import/trace/torch_category.h"

namespace planetrace {

constexpr bool IsDeviceNumber(int64_t number) { return number >= 0 && number < 1024; }

// Its text lasts as long as the record, and until the next Translate.
class TorchEvent {
 public:
  // `pid` is the number in the record's pid, which may be text.
  void Translate(const JsonRecord& record, std::optional<int64_t> pid);

  TraceCategory category() const { return category_; }
  absl::string_view name() const { return name_; }
  LineKind kind() const { return kind_; }
  std::optional<int64_t> device() const { return device_; }  // None on the host.
  std::optional<int64_t> stream() const { return stream_; }  // None if the tid is the stream.
  std::vector<NamedStat>& stats() { return stats_; }

 private:
  // An empty text that lasts as long as the event's. It reuses the memory of an earlier event's.
  std::string& NewText();
  absl::string_view Keep(absl::string_view text) {
    return NewText().assign(text.data(), text.size());
  }
  void AddInt(absl::string_view key, int64_t value) {
    stats_.push_back({key, StatValue::Int(value)});
  }
  void AddText(absl::string_view key, absl::string_view text) {
    stats_.push_back({key, StatValue::Text(Keep(text))});
  }
  void AddDetails(absl::string_view key, absl::string_view text);
  // An argument that is then not copied under its own name.
  absl::string_view Consume(absl::string_view key, absl::string_view absent = "0");
  void Rename(absl::string_view key, absl::string_view to);

  void MoveToDevice(LineKind kind, std::optional<int64_t> pid);
  void TranslateOperator();
  void TranslatePythonCall();
  void TranslateAllocation();
  void TranslateKernel();
  void TranslateCollective();
  void TranslateCopy();
  void TranslateMemset();

  JsonFields args_;
  absl::string_view name_;
  LineKind kind_ = LineKind::kScopes;
  TraceCategory category_ = TraceCategory::kUnknown;
  std::optional<int64_t> device_;
  std::optional<int64_t> stream_;
  std::vector<NamedStat> stats_;
  std::vector<absl::string_view> consumed_;
  std::deque<std::string> texts_;
  size_t texts_in_use_ = 0;
};

// The plane stats for an entry of "deviceProperties". They point into it.
std::vector<NamedStat> DeviceStatsOf(const JsonFields& properties);

}  // namespace planetrace
