#include "tracer/stacks/python_threads.h"

#include <algorithm>
#include <cstddef>
#include <ctime>
#include <utility>

namespace planetrace::stacks {
namespace {

// libc keeps the id in the thread's descriptor, to which a pthread_t points.
uint32_t ThreadIdInDescriptor(ProcessMemory memory, uintptr_t pthread) {
  alignas(64) uintptr_t descriptor[128];
  if (!memory.Read(pthread, descriptor, sizeof descriptor)) return 0;
  if (memory.is_this_process()) {
    // Our own libc gives it out inside the id of a clock. It gets a copy, since the thread may have
    // ended.
    clockid_t clock = 0;
    if (pthread_getcpuclockid(reinterpret_cast<pthread_t>(descriptor), &clock) != 0) return 0;
    return static_cast<uint32_t>(~(clock >> 3));
  }
  // Another process's glibc may be of any version. In all, the id is three words before the
  // futex_offset of the thread's list of robust mutexes, which has the same value in every thread
  // (struct pthread, in nptl/descr.h).
  constexpr auto kRobustFutexOffset = static_cast<uintptr_t>(-32);
  const uintptr_t* found = std::find(descriptor + 3, std::end(descriptor), kRobustFutexOffset);
  return found == std::end(descriptor) ? 0 : static_cast<uint32_t>(found[-3]);
}

}  // namespace

bool ThreadStateCopy::Read(ProcessMemory memory, uintptr_t address) {
  constexpr int kWord = sizeof(uintptr_t);
  const int last = std::max({fields_.top_frame, fields_.pthread, fields_.native_id, fields_.serial,
                             fields_.data_stack + 2 * kWord});
  return memory.Read(address, bytes_, last + kWord);
}

uint32_t ThreadIdOf(ProcessMemory memory, const PythonLayout& layout,
                    const ThreadStateCopy& state) {
  const auto native_id =
      layout.thread.native_id == 0 ? 0 : static_cast<uint32_t>(state.At(layout.thread.native_id));
  if (layout.minor >= 12) return native_id;
  // Until a new thread runs, its state has the ids of the thread that started it, and its
  // gilstate_counter is 0.
  constexpr int kCounterBeforePthread = 16;
  const auto counter = static_cast<int>(state.At(layout.thread.pthread - kCounterBeforePthread));
  if (counter == 0 || state.pthread() == 0) return 0;
  // 3.10 does not keep the id, and 3.11 not across a fork.
  const uint32_t id = ThreadIdInDescriptor(memory, state.pthread());
  return id != 0 ? id : native_id;
}

PythonThreads::State* PythonThreads::PlaceOf(uintptr_t address) {
  return std::ranges::lower_bound(states_, states_ + state_count_, address, {}, &State::address);
}

bool PythonThreads::Learn(uintptr_t address, const ThreadStateCopy& state) {
  State* place = PlaceOf(address);
  State* const end = states_ + state_count_;
  if (place == end || place->address != address) {
    if (has_too_many()) return false;
    std::move_backward(place, end, end + 1);
    ++state_count_;
  } else if (place->serial == state.serial() && place->interpreter == state.interpreter() &&
             place->pthread == state.pthread() && place->thread_id != 0) {
    place->is_listed = true;
    return true;
  }
  *place = {.address = address,
            .interpreter = state.interpreter(),
            .serial = state.serial(),
            .pthread = state.pthread(),
            .thread_id = ThreadIdOf(memory_, layout_, state),
            .is_listed = true,
            .name_tries = 0,
            .name_checksum = 0};
  has_changed_ = true;
  return false;
}

bool PythonThreads::ListStates(uintptr_t interpreter, bool all) {
  constexpr int kTries = 4;
  for (int tries = 0; tries < kTries; ++tries) {
    size_t count = 0;
    const auto learn = [&](uintptr_t address, const ThreadStateCopy& state) {
      // After a try that broke off, unknown states may lie behind known ones.
      const bool was_known = Learn(address, state);
      return (!was_known || all || tries > 0) && ++count < kMostStates;
    };
    if (ForEachThreadState(memory_, layout_, interpreter, learn)) return true;
  }
  return false;
}

bool PythonThreads::Update() {
  const size_t count_before = state_count_;
  has_changed_ = false;
  const bool all = std::exchange(must_list_all_, false);
  ThreadStateCopy copy(layout_);
  for (State& state : states()) {
    if (all) {
      state.is_listed = false;
    } else if (state.thread_id == 0 && copy.Read(memory_, state.address) &&
               copy.serial() == state.serial) {
      state.pthread = copy.pthread();
      state.thread_id = ThreadIdOf(memory_, layout_, copy);
      has_changed_ = has_changed_ || state.thread_id != 0;
    }
  }

  struct Interpreters {
    uintptr_t newest;
    uintptr_t main;
  };
  const auto interpreters =
      memory_.Get<Interpreters>(runtime_.state + layout_.runtime.interpreters);
  main_interpreter_ = interpreters.main;
  gil_count_ = 0;
  for (uintptr_t one = interpreters.newest; interpreters.main != 0;) {
    // The main one ends the list, and is looked at even if the way there is broken or too long.
    if (one == 0 || gil_count_ == kMostInterpreters - 1 || has_too_many()) one = interpreters.main;
    gils_[gil_count_++] = layout_.runtime.gil != 0 ? runtime_.state + layout_.runtime.gil
                                                   : memory_.Get(one + layout_.interpreter.gil);
    if (!ListStates(one, all)) must_list_all_ = true;
    if (one == interpreters.main) break;
    one = memory_.Get(one + layout_.interpreter.next);
  }
  if (interpreters.main == 0) {
    state_count_ = 0;
  } else if (all && !must_list_all_) {
    const auto is_gone = [](const State& state) { return !state.is_listed; };
    state_count_ = std::remove_if(states_, states_ + state_count_, is_gone) - states_;
  }
  return has_changed_ || state_count_ != count_before;
}

uintptr_t PythonThreads::GilAround(uintptr_t address) const {
  for (const uintptr_t gil : std::span(gils_, gil_count_)) {
    if (gil != 0 && address - gil < sizeof(GilState)) return gil;
  }
  return 0;
}

uint32_t PythonThreads::GilHolder(uintptr_t gil) {
  if (gil_count_ == 0) return 0;
  GilState state;
  ThreadStateCopy holder(layout_);
  if (!memory_.Read(gil != 0 ? gil : gils_[gil_count_ - 1], &state, offsetof(GilState, switches)) ||
      state.locked != 1 || !holder.Read(memory_, state.last_holder)) {
    return 0;
  }
  const State* known = PlaceOf(state.last_holder);
  const bool is_known = known != states_ + state_count_ && known->address == state.last_holder &&
                        known->serial == holder.serial() && known->thread_id != 0;
  return is_known ? known->thread_id : ThreadIdOf(memory_, layout_, holder);
}

}  // namespace planetrace::stacks
