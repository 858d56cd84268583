#include "tracer/stacks/thread_files.h"

#include <dirent.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstdio>
#include <cstring>
#include <ctime>
#include <utility>

#include "tracer/abi/process_stat.h"
#include "tracer/stacks/proc_file.h"

namespace planetrace::stacks {

const char kLacksThreadList[] =
    "stack samples have only the main thread and those seen with the GIL, and guess their states, "
    "since the process cannot read /proc: mount it";
const char kLacksSystemCalls[] =
    "stack samples do not say what a blocked thread waits for, not even for the GIL, since "
    "/proc/PID/syscall is withheld, as under gVisor or after a change of user: there the job can "
    "call prctl(PR_SET_DUMPABLE, 1)";
const char kLacksCoreWaits[] =
    "stack samples may count a wait for a core as running, since there is no /proc/PID/schedstat, "
    "as under gVisor or in a kernel without CONFIG_SCHED_INFO: run it on a kernel that has it";

namespace {

// How the kernel numbers CPU clocks, as in its linux/posix-timers.h.
constexpr clockid_t ProcessCpuClock(uint32_t pid) { return static_cast<clockid_t>(~pid << 3 | 2); }
constexpr clockid_t ThreadCpuClock(uint32_t id) { return static_cast<clockid_t>(~id << 3 | 6); }

std::optional<int64_t> ReadCpuClock(clockid_t clock) {
  timespec time{};
  if (clock_gettime(clock, &time) != 0) return std::nullopt;
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

// Takes a number, and the one character after it, from the front of `text`.
template <typename Number>
bool TakeProcNumber(std::string_view& text, Number& number) {
  const bool is_hex = text.starts_with("0x");
  const char* const end = text.data() + text.size();
  const auto [stop, error] =
      std::from_chars(text.data() + (is_hex ? 2 : 0), end, number, is_hex ? 16 : 10);
  text = {std::min(stop + 1, end), end};
  return error == std::errc();
}

struct NamespaceIds {
  int count = 0;  // One for each pid namespace, from that of /proc inwards.
  uint32_t innermost = 0;
};

NamespaceIds ReadNamespaceIds(int folder_fd, const char* status_path) {
  constexpr std::string_view kKey = "\nNSpid:\t";
  char buffer[16 << 10];  // The line comes after that of the groups, of which there may be many.
  std::string_view text = ReadProcFile(folder_fd, status_path, buffer);
  NamespaceIds ids;
  const size_t at = text.find(kKey);
  if (at == text.npos) return ids;
  text.remove_prefix(at + kKey.size());
  while (TakeProcNumber(text, ids.innermost)) ++ids.count;
  return ids;
}

bool MeansNoSuchFileOrThread(int error) { return error == ENOENT || error == ESRCH; }

}  // namespace

ThreadState ParseSystemCallFile(std::string_view text) {
  using Kind = ThreadState::Kind;
  if (text.starts_with("running")) return {.kind = Kind::kRunnable};
  // The call's number, its six arguments unless the number is -1, and then the two registers.
  int64_t number = 0;
  uintptr_t words[8] = {};
  size_t count = 0;
  if (!TakeProcNumber(text, number)) return {};
  while (count < std::size(words) && TakeProcNumber(text, words[count])) ++count;
  if (count != (number < 0 ? 2 : 8)) return {};
  // A thread that has ended has no registers.
  if (number < 0 && words[0] == 0 && words[1] == 0) return {.kind = Kind::kZombie};
  return {.kind = Kind::kBlocked,
          .system_call = number < 0 || number > INT32_MAX ? -1 : static_cast<int32_t>(number),
          .first_argument = number < 0 ? 0 : words[0],
          .stack_pointer = words[count - 2],
          .program_counter = words[count - 1]};
}

ThreadFiles::ThreadFiles(int proc_fd, int32_t pid)
    : pid_(pid), is_this_process_(pid == getpid()), tasks_fd_(OpenProcFile(proc_fd, "task")) {
  if (can_list()) {
    ids_differ_ = ReadNamespaceIds(proc_fd, "status").count > 1;
  } else if (is_this_process_) {
    lacks_list_ = Lack::kFound;
  }
  const auto own_clock_moves = [] {
    const std::optional<int64_t> before = ReadCpuClock(CLOCK_THREAD_CPUTIME_ID);
    return before != ReadCpuClock(CLOCK_THREAD_CPUTIME_ID);
  };
  // A coarse clock may happen to take a step once, but not twice in a row.
  has_exact_clocks_ = is_this_process_;
  for (int tries = 0; tries < 2; ++tries) has_exact_clocks_ &= own_clock_moves();
}

ThreadFiles::~ThreadFiles() { CloseProcFile(tasks_fd_); }

const char* ThreadFiles::TakeLack() {
  const std::pair<Lack*, const char*> lacks[] = {{&lacks_list_, kLacksThreadList},
                                                 {&lacks_system_calls_, kLacksSystemCalls},
                                                 {&lacks_totals_, kLacksCoreWaits}};
  for (const auto& [lack, text] : lacks) {
    if (*lack != Lack::kFound) continue;
    *lack = Lack::kTaken;
    return text;
  }
  return nullptr;
}

size_t ThreadFiles::Count() const {
  // The folder has a link for each thread, and two of its own.
  struct stat folder {};
  if (syscall(SYS_fstat, tasks_fd_, &folder) != 0 || folder.st_nlink < 2) return 0;
  return folder.st_nlink - 2;
}

void ThreadFiles::List(void (*visit)(void*, uint32_t), void* context) {
  const int fd = OpenProcFile(tasks_fd_, ".");
  alignas(dirent64) char entries[8192];
  for (long size = 0; (size = syscall(SYS_getdents64, fd, entries, sizeof entries)) > 0;) {
    for (const char* at = entries; at < entries + size;) {
      std::string_view name = at + offsetof(dirent64, d_name);
      if (uint32_t id = 0; TakeProcNumber(name, id)) visit(context, id);
      at += reinterpret_cast<const dirent64*>(at)->d_reclen;
    }
  }
  CloseProcFile(fd);
}

std::optional<ThreadHandle> ThreadFiles::Find(uint32_t listed_id) {
  if (!ids_differ_) return ThreadHandle{.listed_id = listed_id, .id = listed_id};
  char path[32];
  snprintf(path, sizeof path, "%u/status", listed_id);
  const uint32_t id = ReadNamespaceIds(tasks_fd_, path).innermost;
  if (id == 0) return std::nullopt;
  return ThreadHandle{.listed_id = listed_id, .id = id};
}

int ThreadFiles::Open(uint32_t listed_id, const char* file) {
  char path[32];
  snprintf(path, sizeof path, "%u/%s", listed_id, file);
  const int fd = OpenProcFile(tasks_fd_, path);
  // The limit has been lowered. Files beyond the new number are closed as they are next read.
  if (fd < 0 && errno == EMFILE) most_open_ = open_count_ / 2;
  return fd;
}

std::string_view ThreadFiles::Read(uint32_t listed_id, const char* file, std::span<char> buffer) {
  const int fd = Open(listed_id, file);
  const std::string_view text = ReadProcFile(fd, buffer);
  CloseProcFile(fd);
  return text;
}

std::string_view ThreadFiles::ReadAndKeep(uint32_t listed_id, const char* file, int& fd,
                                          std::span<char> buffer) {
  if (fd < 0 && (fd = Open(listed_id, file)) >= 0) ++open_count_;
  const std::string_view text = ReadProcFile(fd, buffer);
  if (text.empty() || open_count_ > most_open_) CloseKept(fd);
  return text;
}

void ThreadFiles::CloseKept(int& fd) {
  if (fd < 0) return;
  CloseProcFile(std::exchange(fd, -1));
  --open_count_;
}

void ThreadFiles::Rest(ThreadHandle& thread) {
  CloseKept(thread.system_call_fd);
  if (has_exact_clocks_ || open_count_ > most_open_ / 4 * 3) CloseKept(thread.scheduler_fd);
}

void ThreadFiles::Close(ThreadHandle& thread) {
  CloseKept(thread.system_call_fd);
  CloseKept(thread.scheduler_fd);
}

ThreadState ThreadFiles::State(ThreadHandle& thread) {
  char buffer[256];
  const std::string_view text =
      ReadAndKeep(thread.listed_id, "syscall", thread.system_call_fd, buffer);
  if (!text.empty()) return ParseSystemCallFile(text);
  const int error = errno;
  const ThreadState state = StateWithoutSystemCall(thread);
  // A thread that is just ending has lost its memory, and with that its files look like root's.
  if (state.kind == ThreadState::Kind::kBlocked && error != EMFILE && error != ESRCH &&
      lacks_system_calls_ == Lack::kNone) {
    lacks_system_calls_ = Lack::kFound;
  }
  return state;
}

ThreadState ThreadFiles::StateWithoutSystemCall(const ThreadHandle& thread) {
  using Kind = ThreadState::Kind;
  constexpr uint32_t kExitingFlag = 0x4;  // PF_EXITING.
  if (!can_list()) return {.kind = ReadThreadClock(thread.id) ? Kind::kUnknown : Kind::kGone};
  char buffer[abi::kMaxProcessStatBytes];
  const std::string_view text = Read(thread.listed_id, "stat", buffer);
  if (text.empty() && MeansNoSuchFileOrThread(errno)) return {.kind = Kind::kGone};
  const std::optional<abi::ProcessStat> stat = abi::ParseProcessStat(text);
  if (!stat) return {};
  if (stat->state == 'Z' || (stat->flags & kExitingFlag) != 0) return {.kind = Kind::kZombie};
  return {.kind = stat->state == 'R' ? Kind::kRunnable : Kind::kBlocked};
}

std::optional<SchedulerTotals> ThreadFiles::Totals(ThreadHandle& thread) {
  if (lacks_totals_ != Lack::kNone || !can_list()) return std::nullopt;
  char buffer[80];
  std::string_view text = ReadAndKeep(thread.listed_id, "schedstat", thread.scheduler_fd, buffer);
  SchedulerTotals totals;
  if (TakeProcNumber(text, totals.run_ns) && TakeProcNumber(text, totals.wait_ns) &&
      TakeProcNumber(text, totals.turns) && totals.turns != 0) {
    has_seen_totals_ = true;
    return totals;
  }
  // A thread that has gone has no files, and a new one has had no turn yet. But where the sampler
  // gets nothing time after time, the kernel lacks the file or fills it with zeros.
  constexpr uint32_t kMostFailures = 3;
  if (!has_seen_totals_ && ++failed_totals_ >= kMostFailures && Count() != 0) {
    lacks_totals_ = Lack::kFound;
  }
  return std::nullopt;
}

std::optional<int64_t> ThreadFiles::ReadThreadClock(uint32_t id) const {
  return is_this_process_ ? ReadCpuClock(ThreadCpuClock(id)) : std::nullopt;
}

std::optional<int64_t> ThreadFiles::Progress(ThreadHandle& thread) {
  if (has_exact_clocks_) return ReadThreadClock(thread.id);
  // The turns tell of a thread that has only just got a core.
  const std::optional<SchedulerTotals> totals = Totals(thread);
  return totals ? std::optional(totals->run_ns + totals->turns) : std::nullopt;
}

std::optional<int64_t> ThreadFiles::ProcessRunNs() const {
  return ReadCpuClock(ProcessCpuClock(pid_));
}

std::string_view ThreadFiles::Name(uint32_t listed_id, std::span<char> buffer) {
  std::string_view name = Read(listed_id, "comm", buffer);
  if (name.ends_with('\n')) name.remove_suffix(1);
  return name;
}

}  // namespace planetrace::stacks
