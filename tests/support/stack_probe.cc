// Runs PythonStacks with no sampler around it, thousands of times a second, which brings out in a
// moment the torn reads that a capture would meet in hours. stack_probe.py loads it into the
// interpreter under test.
#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <string>

#include "server/stacks/line_table.h"
#include "tracer/stacks/python_stacks.h"

namespace planetrace::stacks {
namespace {

// The process that is read is this one or its fork, so the addresses are the same.
class OwnSymbols final : public SymbolSource {
 public:
  uintptr_t AddressOf(const char* name) const override {
    return reinterpret_cast<uintptr_t>(dlsym(RTLD_DEFAULT, name));
  }
};

// Counts lines of the form "KIND<tab>THREAD<tab>TEXT".
class Tally final : public RecordSink {
 public:
  bool Write(abi::RecordType type, std::initializer_list<std::string_view> parts) override {
    const std::string_view* part = parts.begin();
    if (type == abi::RecordType::kSampledThreadName) {
      const auto record = FieldIn<abi::SampledThreadName>(part[0].data(), 0);
      Count("name", record.thread_id, std::string(part[1]));
    } else {
      const auto record = FieldIn<abi::PythonFunction>(part[0].data(), 0);
      functions_[record.id] = {
          std::string(part[1]) + ":" + std::string(part[2]),
          LineTable(record.python_minor, record.first_line, {part[3].data(), part[3].size()})};
    }
    return true;
  }
  void Remark(const char* text) override { Count("remark", 0, text); }

  void Count(const std::string& kind, uint32_t thread_id, const std::string& text) {
    ++counts_[kind + "\t" + std::to_string(thread_id) + "\t" + text];
  }

  void CountStack(uint32_t thread_id, const PythonStacks::Stack& stack) {
    std::string text = stack.lacks_outer_frames ? ":(more):0:0;" : "";
    for (size_t i = stack.frames.size(); i-- > 0;) {
      const abi::PythonFrame& frame = stack.frames[i];
      const Function& function = functions_.at(frame.function);
      text += function.name + ":" + std::to_string(function.lines.LineAt(frame.offset)) + ":" +
              std::to_string(frame.is_entry) + ";";
    }
    Count("stack", thread_id, text);
  }

  std::string Text() const {
    std::string text;
    for (const auto& [line, count] : counts_) text += std::to_string(count) + "\t" + line + "\n";
    return text;
  }

 private:
  struct Function {
    std::string name;
    LineTable lines;
  };
  std::map<uint32_t, Function> functions_;
  std::map<std::string, int> counts_;
};

}  // namespace

// Reads these threads of process `pid`, or of this one if that is 0, `ticks` times.
extern "C" const char* probe_stacks(int pid, const uint32_t* thread_ids, int thread_count,
                                    int ticks, int pause_us) {
  const int fd = pid == 0 ? -1 : open(("/proc/" + std::to_string(pid) + "/mem").c_str(), O_RDONLY);
  Tally tally;
  PythonStacks stacks(pid == 0 ? ProcessMemory::OfThisProcess() : ProcessMemory::Through(fd),
                      tally);
  stacks.Attach(OwnSymbols());
  for (int tick = 0; tick < ticks; ++tick) {
    stacks.BeginTick();
    tally.Count("gil", stacks.GilHolder(), "");
    for (const uint32_t thread_id : std::span(thread_ids, thread_count)) {
      PythonStacks::Stack stack;
      if (stacks.Read(thread_id, stack) == PythonStacks::Failure::kNone) {
        tally.CountStack(thread_id, stack);
      } else {
        tally.Count("torn", thread_id, "");
      }
    }
    usleep(pause_us);
  }
  if (pid != 0) close(fd);
  static std::string text;
  text = tally.Text();
  return text.c_str();
}

// Fills `lines` with the line of each of a code object's instructions.
extern "C" void probe_lines(int minor, int first_line, const char* table, size_t table_bytes,
                            int* lines, int instructions) {
  const LineTable decoded(minor, first_line, {table, table_bytes});
  for (int i = 0; i < instructions; ++i) lines[i] = decoded.LineAt(2 * i);
}

}  // namespace planetrace::stacks
