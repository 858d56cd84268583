#include <rapidjson/stringbuffer.h>
#include <rapidjson/writer.h>

#include <set>

#include "client/stacks/stack_formats.h"
#include "proto/base/contract.h"
#include "proto/base/text.h"

namespace planetrace {
namespace {

class StackJsonWriter {
 public:
  std::string Write(std::span<const StackGroup> groups, const v1::Manifest& manifest) {
    writer_.StartObject();
    Objects("groups", groups, [this](const StackGroup& group) { WriteGroup(group); });
    Objects("hosts", manifest.hosts(), [this](const v1::Host& host) { WriteHost(host); });
    Values("warnings", manifest.warnings());
    writer_.EndObject();
    return std::string(buffer_.GetString(), buffer_.GetSize()) + "\n";
  }

 private:
  void Value(absl::string_view text) {
    const std::string valid = ValidUtf8(text);
    writer_.String(valid.data(), static_cast<rapidjson::SizeType>(valid.size()));
  }
  void Value(int64_t number) { writer_.Int64(number); }

  template <typename TextOrNumber>
  void Put(const char* key, const TextOrNumber& value) {
    writer_.Key(key);
    Value(value);
  }
  void PutFlag(const char* key, bool value) {
    writer_.Key(key);
    writer_.Bool(value);
  }
  template <typename Range>
  void Values(const char* key, const Range& values) {
    writer_.Key(key);
    writer_.StartArray();
    for (const auto& value : values) Value(value);
    writer_.EndArray();
  }
  template <typename Range, typename WriteMembers>
  void Objects(const char* key, const Range& items, WriteMembers write_members) {
    writer_.Key(key);
    writer_.StartArray();
    for (const auto& item : items) {
      writer_.StartObject();
      write_members(item);
      writer_.EndObject();
    }
    writer_.EndArray();
  }

  void WriteState(const ThreadStack& thread) {
    Put("state", NameOf(thread.activity));
    Put("system_call", thread.system_call);
    Put("gil_holder", thread.gil_holder);
  }

  void WriteGroup(const StackGroup& group) {
    std::set<int32_t> ranks;
    std::vector<int32_t> pids;
    std::set<std::string> hosts;
    for (const ThreadStack* thread : group.one_per_process) {
      if (thread->process->rank() != kNoRank) ranks.insert(thread->process->rank());
      pids.push_back(thread->process->pid());
      hosts.insert(thread->host->name());
    }
    Put("job", group.process().job());
    Put("role", group.process().role());
    Values("ranks", ranks);
    Values("pids", pids);
    Values("hosts", hosts);
    Put("thread", group.thread_name);
    PutFlag("main", group.typical->is_main);
    PutFlag("odd", group.is_odd);
    PutFlag("idle", group.is_idle);
    WriteState(*group.typical);
    Objects("frames", group.typical->frames, [this](const StackFrame& frame) {
      Put("function", frame.function);
      Put("file", frame.file);
      Put("line", frame.line);
      Put("kind", frame.kind == FrameKind::kPython   ? "python"
                  : frame.kind == FrameKind::kNative ? "native"
                                                     : "unknown");
    });
    PutFlag("native_frames_vary", group.native_frames_vary);
    Objects("threads", group.threads, [this](const ThreadStack* thread) {
      Put("host", thread->host->name());
      Put("pid", thread->process->pid());
      Put("rank", thread->process->rank());
      Put("id", thread->thread_id);
      Put("name", thread->name);
      WriteState(*thread);
    });
  }

  template <typename HostOrProcess>
  void WriteOutcome(const HostOrProcess& subject) {
    Put("status", subject.status());
    Put("reason", subject.reason());
    Values("notes", subject.notes());
  }

  void WriteHost(const v1::Host& host) {
    Put("name", host.name());
    WriteOutcome(host);
    Objects("processes", host.processes(), [this](const v1::Process& process) {
      Put("pid", process.pid());
      Put("job", process.job());
      Put("role", process.role());
      Put("rank", process.rank());
      Put("command", process.command());
      PutFlag("no_agent", process.no_agent());
      WriteOutcome(process);
    });
  }

  rapidjson::StringBuffer buffer_;
  rapidjson::Writer<rapidjson::StringBuffer> writer_{buffer_};
};

}  // namespace

std::string StacksAsJson(std::span<const StackGroup> groups, const v1::Manifest& manifest) {
  return StackJsonWriter().Write(groups, manifest);
}

}  // namespace planetrace
