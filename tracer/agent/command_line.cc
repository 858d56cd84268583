#include "tracer/agent/command_line.h"

#include <algorithm>
#include <optional>

#include "tracer/agent/hash.h"
#include "tracer/agent/system.h"

namespace planetrace::agent {
namespace {

constexpr int64_t kTitlePollMs = 500;

struct CommandLinePart {
  explicit CommandLinePart(size_t offset)
      : size(ReadSmallFile("/proc/self/cmdline", text, sizeof text, static_cast<off_t>(offset))) {
    std::replace(text, text + size, '\0', abi::kArgumentSeparator);
  }
  std::string_view view() const { return {text, size}; }

  char text[4096];
  size_t size;
};

uint32_t sent_command_line_hash;
int64_t next_title_poll_ms;
std::optional<CommandLinePart> first_command_line;  // A forked child keeps its parent's.

// Where the first of the original arguments shows in a title, or its size. The shortest are passed
// over, since any title may hold those by chance.
size_t FindFirstArgument(std::string_view title) {
  constexpr size_t kShortestSought = 4;
  size_t first = title.size();
  std::string_view rest = first_command_line->view();
  for (size_t at = 0; (at = rest.find(abi::kArgumentSeparator)) != std::string_view::npos;) {
    rest.remove_prefix(at + 1);
    const std::string_view argument(rest.data(),
                                    std::min(rest.find(abi::kArgumentSeparator), rest.size()));
    if (argument.size() >= kShortestSought) first = std::min(first, title.find(argument, 1));
  }
  return first;
}

}  // namespace

void RememberFirstCommandLine() {
  if (!first_command_line) first_command_line.emplace(0);
}

void AddProgram(abi::Message& message) {
  message.Add(abi::field::kCommand,
              {program_invocation_name, strnlen(program_invocation_name, 256)});
}

void SendWithCommandLine(abi::Message& hello, const Connection& connection) {
  const CommandLinePart start(0);
  sent_command_line_hash = HashOf(start.view());
  if (start.size > 0) hello.Add(abi::field::kArguments, start.view());
  if (start.view() != first_command_line->view()) {
    hello.Add(abi::field::kFirstArgumentAt, FindFirstArgument(start.view()));
  }
  if (!connection.Send(hello) || start.size < sizeof start.text) return;
  for (size_t offset = start.size; offset < abi::kMaxCommandLineBytes;) {
    const CommandLinePart part(offset);
    abi::Message more(abi::MessageType::kMoreArguments, 0);
    more.Add(abi::field::kArguments, part.view());
    if (part.size == 0 || !connection.Send(more)) return;
    offset += part.size;
  }
}

bool CommandLineHasChanged(bool is_urgent) {
  if (!is_urgent && NowMs() < next_title_poll_ms) return false;
  next_title_poll_ms = NowMs() + kTitlePollMs;
  const CommandLinePart start(0);
  return start.size > 0 && HashOf(start.view()) != sent_command_line_hash;
}

}  // namespace planetrace::agent
