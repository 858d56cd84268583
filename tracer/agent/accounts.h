// Captures share one buffer's records, but each has an account of its own for what it lost and what
// it should be told (abi/shared_memory.h). This decides whose accounts a drop or a note goes to.
//
// A set of captures is a mask, with a bit for each slot from 0 to abi::kMaxAccounts - 1.
#pragma once

#include <atomic>
#include <bit>
#include <cstdint>

#include "tracer/abi/records.h"
#include "tracer/abi/shared_memory.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

using abi::Source;

using CaptureSet = uint64_t;
static_assert(abi::kMaxAccounts <= 8 * sizeof(CaptureSet));

constexpr CaptureSet CaptureIn(uint32_t slot) { return CaptureSet{1} << slot; }
constexpr uint32_t BitOf(Source source) { return 1U << static_cast<uint32_t>(source); }

template <typename Visitor>
void ForEachSlot(CaptureSet captures, Visitor&& visit) {
  for (; captures != 0; captures &= captures - 1) {
    visit(static_cast<uint32_t>(std::countr_zero(captures)));
  }
}

// What a capture asks of the process.
struct Selection {
  int level = 0;
  bool has_nvtx = true;
  uint32_t sources = BitOf(Source::kScopes);
  uint32_t options[abi::kSources] = {};  // Bits that each source's tracer gives a meaning.
};

// Who a note is for: the captures that the source works for. The other fields narrow that down.
struct Audience {
  // NOLINTNEXTLINE(google-explicit-constructor): most notes name no more than their source.
  constexpr Audience(Source from) : source(from) {}

  Source source;
  CaptureSet among = ~CaptureSet{0};
  uint32_t with_options = 0;         // Only those that asked for all of these.
  uint64_t closed_before_ticks = 0;  // If it is set, only those whose window had closed by then.
  uint64_t opened_before_ticks = 0;  // Likewise, only those whose window had opened.
};

// But for the control thread's part, all of it is safe on any thread and in a signal handler.
class Accounts {
 public:
  // These two count for each capture that wants the source and level and whose window holds
  // `ticks`.
  void CountDrop(Source source, int level, uint64_t ticks) const;
  void Count(abi::Tally tally, Source source, int level, uint64_t ticks) const;

  // A GPU's records come long after their time. This counts for each capture that wants the source
  // and whose window overlaps the ticks given. Where the time is unknown, they are 0 and now.
  void CountLateDrops(Source source, uint64_t count, uint64_t from_ticks, uint64_t to_ticks) const;
  // This counts for each capture that wants the source and whose window has opened by `now_ticks`.
  void CountLate(abi::Tally tally, Source source, uint64_t count, uint64_t now_ticks) const;

  // A note about this moment. Captures that have yet to start hear it only if none has started.
  void AddNote(const Audience& audience, abi::NoteKind kind, const char* text) const;
  // A loss for each capture that wants the source and whose window holds `ticks`.
  void AddLossAt(Source source, uint64_t ticks, const char* text) const;
  // A note about a state that lasts until the source stops. Captures that join later hear it too.
  void AddLastingNote(const Audience& audience, abi::NoteKind kind, const char* text);

  // Tells every capture that nothing is cut off if the process ends now.
  void MarkExited() const;

  // The rest is the control thread's.

  void Open(uint32_t slot, abi::Header& account, const Selection& selection);
  void MarkStarted(uint32_t slot) { started_ |= CaptureIn(slot); }
  void Close(uint32_t slot);
  // Says which captures a tracer works for. Those that are new to it get its lasting notes.
  void SetListeners(Source source, CaptureSet captures);
  void ForgetLastingNotes(Source source);
  // Whether the source has dropped an event before that time, and since ForgetDrops.
  bool HasDroppedBefore(Source source, uint64_t ticks) const;
  void ForgetDrops(Source source) { StateOf(source).first_drop_ticks = 0; }
  void AddNoteTo(uint32_t slot, abi::NoteKind kind, const char* text) const;

 private:
  static constexpr uint32_t kLastingNotesEach = 12;

  // The fields are atomic because a slow thread may still read them when the slot is used again.
  struct Slot {
    std::atomic<abi::Header*> account;
    std::atomic<int> level;
    std::atomic<uint32_t> options[abi::kSources];
  };
  struct LastingNote {
    abi::Note note;
    uint32_t with_options;
  };
  struct SourceState {
    std::atomic<CaptureSet> wanted_by;
    std::atomic<CaptureSet> listeners;
    mutable std::atomic<uint64_t> first_drop_ticks;  // 0 if there was none.
    std::atomic<uint32_t> lasting_count;
    LastingNote lasting[kLastingNotesEach];
  };

  const SourceState& StateOf(Source source) const { return sources_[static_cast<size_t>(source)]; }
  SourceState& StateOf(Source source) { return sources_[static_cast<size_t>(source)]; }
  template <typename Visitor>
  void ForEachHolding(Source source, int level, uint64_t ticks, Visitor&& visit) const;
  template <typename Visitor>
  void ForEachOpenedBy(Source source, uint64_t ticks, Visitor&& visit) const;
  void Tell(CaptureSet captures, const Audience& audience, abi::NoteKind kind,
            const char* text) const;

  std::atomic<CaptureSet> started_;
  Slot slots_[abi::kMaxAccounts];
  SourceState sources_[abi::kSources];
};

}  // namespace planetrace::agent

#pragma GCC visibility pop
