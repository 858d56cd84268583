// fake_cuda_job: runs a line of stdin at a time and answers "ok" or "error WHY". See ../README.md.

#include <sys/wait.h>
#include <unistd.h>

#include <iostream>
#include <utility>

#include "tests/fakes/job/command.h"
#include "tests/fakes/serial_thread.h"

namespace fakes::job {
namespace {

std::string& reply = *new std::string;

void Run(std::string_view line);

std::pair<std::string_view, std::string_view> Cut(std::string_view text, std::string_view at) {
  const size_t found = text.find(at);
  if (found == std::string_view::npos) return {text, ""};
  return {text.substr(0, found), text.substr(found + at.size())};
}

// Returns why the line failed, or nothing.
std::string TryRun(std::string_view line) {
  try {
    Run(line);
    return "";
  } catch (const std::exception& error) {
    return error.what();
  }
}

SerialThread& SecondThread() {
  static auto* const thread = new SerialThread;
  return *thread;
}

std::string& second_thread_error = *new std::string;

void Spawn(const Arguments& arguments) {
  SecondThread().Post([line = arguments.text()] { second_thread_error += TryRun(line); });
}

void Join(const Arguments& /*arguments*/) {
  SecondThread().WaitUntilIdle();
  const std::string error = std::exchange(second_thread_error, "");
  if (!error.empty()) throw std::runtime_error(error);
}

void OnSecondThread(const Arguments& arguments) {
  Spawn(arguments);
  Join(arguments);
}

void OnShortThread(const Arguments& arguments) {
  std::string error;
  std::thread([&] { error = TryRun(arguments.text()); }).join();
  if (!error.empty()) throw std::runtime_error(error);
}

void Repeat(const Arguments& arguments) {
  const std::string_view line = Cut(arguments.text(), " ").second;
  for (uint64_t i = 0, count = arguments.Number(0); i < count; ++i) {
    std::string numbered(line);
    for (size_t at = 0; (at = numbered.find("{i}", at)) != std::string::npos;) {
      numbered.replace(at, 3, std::to_string(i));
    }
    Run(numbered);
  }
}

// The child leaves through exit(), so that it runs the exit handlers it inherited.
void Fork(const Arguments& arguments) {
  const pid_t child = fork();
  if (child < 0) throw std::runtime_error("fork failed");
  if (child == 0) std::exit(TryRun(arguments.text()).empty() ? 0 : 1);
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  if (status != 0) throw std::runtime_error("child status " + std::to_string(status));
}

Commands AllCommands() {
  Commands all = {
      {"sleep", [](const Arguments& a) { WaitUntil(NowNs() + a.Number(0) * 1'000'000); }},
      {"exit", [](const Arguments& a) { std::exit(static_cast<int>(a.Number(0, 0))); }},
      {"_exit", [](const Arguments& a) { _exit(static_cast<int>(a.Number(0, 0))); }},
      {"join", Join},
  };
  for (auto* table : {CudaCommands, NcclCommands, NvtxCommands, ProfilerCommands}) {
    all.merge(table());
  }
  return all;
}

void Run(std::string_view line) {
  static const auto& commands = *new Commands(AllCommands());
  // These take the rest of the line, later commands included.
  static const auto& prefixes = *new Commands{{"repeat", Repeat},
                                              {"thread", OnSecondThread},
                                              {"spawn", Spawn},
                                              {"short-thread", OnShortThread},
                                              {"fork", Fork}};
  while (!line.empty()) {
    const auto [first_word, tail] = Cut(line, " ");
    if (const auto prefix = prefixes.find(first_word); prefix != prefixes.end()) {
      return prefix->second(Arguments(tail));
    }
    const auto [command, later] = Cut(line, " ; ");
    const auto [name, arguments] = Cut(command, " ");
    const auto found = commands.find(name);
    if (found == commands.end()) throw std::runtime_error("unknown command " + std::string(name));
    found->second(Arguments(arguments));
    line = later;
  }
}

}  // namespace

void Reply(int64_t number) { reply = " " + std::to_string(number); }

std::string ProgramFolder() {
  char path[4096] = {};
  if (readlink("/proc/self/exe", path, sizeof(path) - 1) < 0) return ".";
  const std::string program = path;
  return program.substr(0, program.rfind('/'));
}

}  // namespace fakes::job

// With arguments, runs those as its lines and does not read stdin.
int main(int argc, char** argv) {
  bool failed = false;
  const auto answer = [&failed](std::string_view line) {
    const std::string error = fakes::job::TryRun(line);
    failed |= !error.empty();
    std::cout << (error.empty() ? "ok" + std::exchange(fakes::job::reply, "") : "error " + error)
              << '\n'
              << std::flush;
  };
  if (argc > 1) {
    for (int i = 1; i < argc; ++i) answer(argv[i]);
    return failed ? 1 : 0;
  }
  std::ios::sync_with_stdio(false);  // Or a forked child's exit would rewind a redirected stdin.
  for (std::string line; std::getline(std::cin, line);) answer(line);
  return 0;
}

// The stand-ins leak on purpose, as the libraries that they play do.
extern "C" const char* __asan_default_options() { return "detect_leaks=0"; }  // NOLINT
