#include "client/stacks/last_stacks.h"

#include <fcntl.h>

#include <map>

#include "proto/base/status.h"
#include "proto/stream/stream_check.h"

namespace planetrace {
namespace {

// A thread has no sample at a tick at which its stack changed while it was read. One that has had
// none for this long is taken to have ended.
constexpr int64_t kLongestSilenceNs = 100'000'000;

struct LatestSample {
  ThreadStack stack;
  std::optional<int64_t> end_ns;  // Empty while only the thread's name is known.
  uint32_t gil_holder = 0;
};
using SamplesByThread = std::map<int64_t, LatestSample>;

std::string ThreadNameIn(const SamplesByThread& threads, int64_t id) {
  const auto found = threads.find(id);
  const bool has_name = found != threads.end() && !found->second.stack.name.empty();
  return has_name ? found->second.stack.name : absl::StrCat("thread ", id);
}

// A process that is read from outside a container is listed under the host's pid, while its threads
// have the container's ids. The main thread is then the oldest, which as a rule has the lowest id.
int64_t MainThreadOf(const v1::Process& process, const SamplesByThread& threads) {
  const bool has_same_ids = !process.no_agent() || threads.contains(process.pid());
  return has_same_ids ? process.pid() : threads.begin()->first;
}

void AppendLiveThreads(const v1::Host& host, const v1::Process& process, SamplesByThread& threads,
                       std::vector<ThreadStack>& stacks) {
  int64_t last_ns = INT64_MIN;
  for (const auto& [id, thread] : threads) {
    last_ns = std::max(last_ns, thread.end_ns.value_or(INT64_MIN));
  }
  const int64_t main_thread = MainThreadOf(process, threads);
  for (const auto& [id, thread] : threads) {
    if (!thread.end_ns || *thread.end_ns < last_ns - kLongestSilenceNs) continue;
    ThreadStack& stack = stacks.emplace_back(thread.stack);
    stack.host = &host;
    stack.process = &process;
    stack.thread_id = id;
    stack.name = ThreadNameIn(threads, id);
    stack.is_main = id == main_thread;
    if (thread.gil_holder != 0) stack.gil_holder = ThreadNameIn(threads, thread.gil_holder);
  }
}

}  // namespace

LastStacks::LastStacks(Session& session) {
  for (int host = 0; host < session.host_count(); ++host) ReadHost(session, host);
}

std::vector<StackFrame> LastStacks::KeepFrames(std::vector<StackFrame> frames) {
  for (StackFrame& frame : frames) {
    frame.function = *texts_.emplace(frame.function).first;
    frame.file = *texts_.emplace(frame.file).first;
  }
  return frames;
}

void LastStacks::ReadHost(Session& session, int host_index) {
  const Session::HostStream& stream = session.stream(host_index);
  const v1::Host& host = session.host(host_index);
  if (stream.frames.empty()) return;
  const absl::StatusOr<File> file = File::Open(stream.path, O_RDONLY);
  if (!file.ok()) return session.Warn(MessageOf(file.status()));

  std::map<uint32_t, SamplesByThread> processes;
  for (const FrameLocation& location : stream.frames) {
    if (location.header.events() != 0 || location.header.process_id() == 0) continue;
    const absl::StatusOr<Chunk> chunk = ReadChunk(*file, location);
    if (!chunk.ok()) {
      session.Warn(DescribeDamage(*file, location, chunk.status()));
      continue;
    }
    for (const Run& run : chunk->runs) {
      if (run.line.kind != LineKind::kSamples) continue;
      LatestSample& latest = processes[location.header.process_id()][run.line.id];
      if (!run.line.name.empty()) latest.stack.name = run.line.name;
      if (run.rows.empty()) continue;
      const int64_t end_ns = run.line.timestamp_ns + run.rows.back().end_ps() / 1000;
      const std::optional<Sample> sample = ReadSample(*chunk, run.rows.back());
      if (!sample || latest.end_ns > end_ns) continue;
      latest.end_ns = end_ns;
      latest.gil_holder = sample->gil_holder;
      latest.stack.activity = sample->activity;
      latest.stack.system_call = std::string(sample->system_call);
      latest.stack.frames = KeepFrames(chunk->stacks.FramesOf(sample->stack));
    }
  }
  for (const v1::Process& process : host.processes()) {
    const auto found = processes.find(process.id());
    if (found != processes.end()) AppendLiveThreads(host, process, found->second, threads_);
  }
}

}  // namespace planetrace
