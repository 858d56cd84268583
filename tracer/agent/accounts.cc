#include "tracer/agent/accounts.h"

#include <cstring>

namespace planetrace::agent {
namespace {

bool NoteEquals(const abi::Note& note, abi::NoteKind kind, const char* text) {
  return note.kind.load() == kind && strncmp(note.text, text, sizeof note.text - 1) == 0;
}

void WriteNote(abi::Note& note, abi::NoteKind kind, const char* text) {
  const size_t size = strnlen(text, sizeof note.text - 1);
  memcpy(note.text, text, size);
  note.text[size] = '\0';
  note.kind.store(kind);
}

void AddToNotes(abi::Header& account, abi::NoteKind kind, const char* text) {
  for (const abi::Note& note : account.notes) {
    if (NoteEquals(note, kind, text)) return;
  }
  // Only a loss counts beyond the last slot, which tells the daemon that it has missed one.
  if (account.notes_taken >= abi::kNoteSlots + (kind == abi::NoteKind::kLoss ? 1 : 0)) return;
  const uint32_t place = account.notes_taken.fetch_add(1);
  if (place < abi::kNoteSlots) WriteNote(account.notes[place], kind, text);
}

void AddToTally(abi::Header& account, abi::Tally tally, uint64_t count) {
  account.tallies[static_cast<uint32_t>(tally)].fetch_add(count, std::memory_order_relaxed);
}

}  // namespace

template <typename Visitor>
void Accounts::ForEachHolding(Source source, int level, uint64_t ticks, Visitor&& visit) const {
  ForEachSlot(StateOf(source).wanted_by, [&](uint32_t slot) {
    abi::Header& account = *slots_[slot].account;
    if (level <= slots_[slot].level && ticks >= account.start_ticks &&
        ticks <= account.stop_ticks) {
      visit(account);
    }
  });
}

template <typename Visitor>
void Accounts::ForEachOpenedBy(Source source, uint64_t ticks, Visitor&& visit) const {
  ForEachSlot(StateOf(source).wanted_by, [&](uint32_t slot) {
    abi::Header& account = *slots_[slot].account;
    if (ticks >= account.start_ticks) visit(account);
  });
}

void Accounts::CountDrop(Source source, int level, uint64_t ticks) const {
  if (std::atomic<uint64_t>& first = StateOf(source).first_drop_ticks; first == 0) first = ticks;
  ForEachHolding(source, level, ticks, [](abi::Header& account) { ++account.dropped; });
}

void Accounts::Count(abi::Tally tally, Source source, int level, uint64_t ticks) const {
  ForEachHolding(source, level, ticks,
                 [tally](abi::Header& account) { AddToTally(account, tally, 1); });
}

void Accounts::CountLateDrops(Source source, uint64_t count, uint64_t from_ticks,
                              uint64_t to_ticks) const {
  ForEachOpenedBy(source, to_ticks, [&](abi::Header& account) {
    if (from_ticks <= account.stop_ticks) account.dropped += count;
  });
}

void Accounts::CountLate(abi::Tally tally, Source source, uint64_t count,
                         uint64_t now_ticks) const {
  ForEachOpenedBy(source, now_ticks,
                  [&](abi::Header& account) { AddToTally(account, tally, count); });
}

void Accounts::AddNoteTo(uint32_t slot, abi::NoteKind kind, const char* text) const {
  AddToNotes(*slots_[slot].account, kind, text);
}

void Accounts::AddLossAt(Source source, uint64_t ticks, const char* text) const {
  ForEachHolding(source, /*level=*/0, ticks,
                 [text](abi::Header& account) { AddToNotes(account, abi::NoteKind::kLoss, text); });
}

bool Accounts::HasDroppedBefore(Source source, uint64_t ticks) const {
  const uint64_t first = StateOf(source).first_drop_ticks;
  return first != 0 && first < ticks;
}

void Accounts::Tell(CaptureSet captures, const Audience& audience, abi::NoteKind kind,
                    const char* text) const {
  ForEachSlot(captures & audience.among, [&](uint32_t slot) {
    const uint32_t options = slots_[slot].options[static_cast<size_t>(audience.source)];
    const abi::Header& account = *slots_[slot].account;
    const bool window_fits =
        (audience.closed_before_ticks == 0 || account.stop_ticks < audience.closed_before_ticks) &&
        (audience.opened_before_ticks == 0 || account.start_ticks < audience.opened_before_ticks);
    if (window_fits && (audience.with_options & ~options) == 0) AddNoteTo(slot, kind, text);
  });
}

void Accounts::AddNote(const Audience& audience, abi::NoteKind kind, const char* text) const {
  const CaptureSet listeners = StateOf(audience.source).listeners;
  const CaptureSet started = listeners & started_;
  Tell(started != 0 ? started : listeners, audience, kind, text);
}

// This stores the note and then reads the listeners, and SetListeners does the opposite. So a
// capture that joins at this very moment hears the note from at least one of them.
void Accounts::AddLastingNote(const Audience& audience, abi::NoteKind kind, const char* text) {
  SourceState& state = StateOf(audience.source);
  bool is_known = false;
  for (const LastingNote& known : state.lasting) is_known |= NoteEquals(known.note, kind, text);
  if (const uint32_t place = is_known ? kLastingNotesEach : state.lasting_count++;
      place < kLastingNotesEach) {
    state.lasting[place].with_options = audience.with_options;
    WriteNote(state.lasting[place].note, kind, text);
  }
  Tell(state.listeners, audience, kind, text);
}

void Accounts::MarkExited() const {
  ForEachSlot(StateOf(Source::kScopes).wanted_by,
              [this](uint32_t slot) { slots_[slot].account.load()->exited = 1; });
}

void Accounts::Open(uint32_t slot, abi::Header& account, const Selection& selection) {
  slots_[slot].account = &account;
  slots_[slot].level = selection.level;
  for (uint32_t source = 0; source < abi::kSources; ++source) {
    slots_[slot].options[source] = selection.options[source];
    if ((selection.sources >> source & 1) != 0) sources_[source].wanted_by |= CaptureIn(slot);
  }
  SetListeners(Source::kScopes, StateOf(Source::kScopes).wanted_by);
}

void Accounts::Close(uint32_t slot) {
  for (SourceState& state : sources_) {
    state.wanted_by &= ~CaptureIn(slot);
    state.listeners &= ~CaptureIn(slot);
  }
  started_ &= ~CaptureIn(slot);
}

void Accounts::SetListeners(Source source, CaptureSet captures) {
  SourceState& state = StateOf(source);
  const CaptureSet newcomers = captures & ~state.listeners.exchange(captures);
  for (const LastingNote& lasting : state.lasting) {
    const abi::NoteKind kind = lasting.note.kind;
    if (kind == abi::NoteKind::kUnwritten) continue;
    Audience audience(source);
    audience.with_options = lasting.with_options;
    Tell(newcomers, audience, kind, lasting.note.text);
  }
}

void Accounts::ForgetLastingNotes(Source source) {
  SourceState& state = StateOf(source);
  for (LastingNote& lasting : state.lasting) lasting.note.kind = abi::NoteKind::kUnwritten;
  state.lasting_count = 0;
}

}  // namespace planetrace::agent
