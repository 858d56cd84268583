#include "tracer/training/loop_event.h"

#include <array>
#include <bit>

#include "tracer/abi/training_records.h"
#include "tracer/training/runs.h"

namespace planetrace::agent {
namespace {

// An event's name and arguments. It points into the description.
class DescribedRecord {
 public:
  DescribedRecord(Track track, const EventDescription& description)
      : name_(description.name != nullptr ? description.name : description.text) {
    if (track == Track::kSteps) {
      Add({nullptr, PLANETRACE_ARG_STEP, 0, {.as_int = description.number}});
    } else if (description.number >= 0) {
      Add(IntArg(description.number_key, description.number));
    }
    if (description.text_key != nullptr) Add(TextArg(description.text_key, description.text));
    for (const auto& [key, value] : description.labels) {
      if (value != nullptr) Add(TextArg(key, value));
    }
  }

  void Add(const planetrace_arg& arg) { args_[count_++] = arg; }
  Name name() const { return Name::Interned(name_); }
  Args args() const { return {args_, count_}; }

 private:
  std::string_view name_;
  planetrace_arg args_[6];
  size_t count_ = 0;
};

}  // namespace

void EventDescription::SetText(std::string_view value) {
  const auto continues_character = [](char byte) { return (byte & 0xc0) == 0x80; };
  size_t size = std::min(value.size(), sizeof text - 1);
  while (size > 0 && size < value.size() && continues_character(value[size])) --size;
  *std::copy_n(value.data(), size, text) = '\0';
}

void LoopEvent::Open(Track track, const EventDescription& description) {
  // An Announce that reads one of these words also sees that the event was closed before.
  const auto words = std::bit_cast<std::array<uint64_t, kWords>>(description);
  for (size_t i = 0; i < kWords; ++i) description_[i].store(words[i], std::memory_order_release);
  const uint64_t run = JoinTrainingRun();
  if (run != 0) {
    const DescribedRecord record(track, description);
    scope_ = Begin(track, record.name(), record.args());
  }
  const uint64_t openings =
      (state_.load(std::memory_order_relaxed) + kFormMask + 1) & kOpeningsMask;
  state_.store(run << kRunShift | openings | kScope, std::memory_order_release);
}

void LoopEvent::Close(Track track, Args args) {
  const uint64_t before = state_.exchange(state_.load(std::memory_order_relaxed) & kOpeningsMask);
  const uint64_t run = before >> kRunShift;
  if (run == 0 || run != TrainingRun()) return;
  (before & kFormMask) == kRange ? EndRange(range_) : End(track, scope_, args);
}

void LoopEvent::Announce(Track track, uint32_t thread_id) {
  const uint64_t run = TrainingRun();
  uint64_t seen = state_;
  if (run == 0 || (seen & kFormMask) == kClosed || seen >> kRunShift == run) return;
  std::array<uint64_t, kWords> words;
  for (size_t i = 0; i < kWords; ++i) words[i] = description_[i].load(std::memory_order_acquire);
  if (state_ != seen) return;  // It has ended meanwhile, and the words may be of two events.

  const auto description = std::bit_cast<EventDescription>(words);
  DescribedRecord record(track, description);
  record.Add(CutAtStart());
  record.Add(UintArg(abi::kOwningThreadKey, thread_id));
  range_ = StartRange(track, record.name(), record.args());
  const uint64_t announced = run << kRunShift | (seen & kOpeningsMask) | kRange;
  // If this fails, its thread has just closed the event without knowing of the range.
  if (!state_.compare_exchange_strong(seen, announced)) EndRange(range_);
}

}  // namespace planetrace::agent
