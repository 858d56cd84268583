#include "tracer/stacks/python_thread_names.h"

#include "tracer/abi/stack_records.h"
#include "tracer/stacks/python_checksum.h"
#include "tracer/stacks/python_frames.h"

namespace planetrace::stacks {
namespace {

// A new thread enters threading._active a moment after it starts, and a native one never does.
constexpr uint8_t kMostNameTries = 16;

}  // namespace

PythonObjects::Entries PythonThreadNames::ActiveThreads(uintptr_t interpreter) {
  constexpr int kModuleDictAt = 16;  // PyModuleObject::md_dict
  constexpr size_t kKeysSearchedEachTick = 32;
  const uintptr_t modules = memory_.Get(interpreter + runtime_.layout.interpreter.modules);
  if (modules != modules_) active_ = name_key_ = 0;
  modules_ = modules;
  if (active_ == 0 && ticks_ >= next_search_tick_) {
    const PythonObjects::Entries entries = objects_.EntriesOf(modules);
    if (entries == searched_modules_) return {};
    next_search_tick_ = ticks_ + entries.count / kKeysSearchedEachTick;
    uintptr_t module_key = 0;
    uintptr_t active_key = 0;
    if (const uintptr_t threading = objects_.ValueOf(entries, "threading", module_key)) {
      const uintptr_t globals = memory_.Get(threading + kModuleDictAt);
      active_ = objects_.ValueOf(objects_.EntriesOf(globals), "_active", active_key);
    } else {
      searched_modules_ = entries;
    }
  }
  return active_ == 0 ? PythonObjects::Entries() : objects_.EntriesOf(active_);
}

bool PythonThreadNames::IsRunningPython(const PythonThreads::State& state) const {
  constexpr size_t kFramesSearched = 4;  // Markers do not count.
  ThreadStateCopy now(runtime_.layout);
  if (!now.Read(memory_, state.address) || now.serial() != state.serial) return false;
  bool has_frame = false;
  ForEachFrame(memory_, runtime_, TopFrameOf(memory_, runtime_.layout, now), kFramesSearched,
               [&has_frame](uintptr_t /*frame*/, uintptr_t /*code*/) {
                 has_frame = true;
                 return false;
               });
  return has_frame;
}

void PythonThreadNames::WriteNameOf(PythonThreads::State& state,
                                    const PythonObjects::Entries& active) {
  if (state.name_tries < kMostNameTries) ++state.name_tries;
  const uintptr_t thread = objects_.ValueOf(active, state.pthread);
  if (thread == 0) return;
  char buffer[256];
  const std::optional<std::string_view> name =
      objects_.ReadString(objects_.AttributeOf(thread, "_name", name_key_), buffer);
  // threading makes up such a name for a native thread, whose own says more.
  if (!name || name->empty() || name->starts_with("Dummy-")) return;
  const uint64_t checksum = ChangeChecksum(*name);
  if (checksum == state.name_checksum) return;

  // The state may be that of a thread that has ended, and whose pthread_t a new thread has now.
  if (!IsRunningPython(state)) return;
  const abi::SampledThreadName record = {.head = {},
                                         .thread_id = state.thread_id,
                                         .name_bytes = static_cast<uint16_t>(name->size()),
                                         .is_deliberate = 1};
  if (!sink_.Write(abi::RecordType::kSampledThreadName, {BytesOf(&record), *name})) return;
  state.name_checksum = checksum;
  state.name_tries = kMostNameTries;
}

void PythonThreadNames::Write(PythonThreads& threads) {
  constexpr uint64_t kTicksBetweenSecondLooks = 4;
  constexpr int kMostThreadsEachTick = 1024;
  const std::span<PythonThreads::State> states = threads.states();
  const bool has_second_look = ++ticks_ % kTicksBetweenSecondLooks == 0 && !states.empty();
  const PythonThreads::State* in_turn =
      has_second_look ? &states[ticks_ / kTicksBetweenSecondLooks % states.size()] : nullptr;
  std::optional<PythonObjects::Entries> active;
  int looked_at = 0;
  for (PythonThreads::State& state : states) {
    if (state.thread_id == 0 || state.interpreter != threads.main_interpreter() ||
        (state.name_tries == kMostNameTries && &state != in_turn)) {
      continue;
    }
    if (!active) active = ActiveThreads(state.interpreter);
    WriteNameOf(state, *active);
    if (++looked_at == kMostThreadsEachTick) return;
  }
}

}  // namespace planetrace::stacks
