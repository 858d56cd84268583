#include "proto/base/child_process.h"

#include <gmock/gmock.h>

#include <csignal>

namespace planetrace {
namespace {

// Returns once every holder of the writing end has closed it.
std::string ReadToEnd(Pipe& pipe) {
  pipe.writer = UniqueFd();
  std::string text;
  for (char c = 0; read(pipe.reader.get(), &c, 1) == 1;) text += c;
  return text;
}

TEST(ChildProcess, GivesExitCodesAsAShellDoes) {
  EXPECT_EQ(ChildProcess::Spawn({"sh", "-c", "exit 7"})->Wait(), 7);
  EXPECT_EQ(ChildProcess::Spawn({"sh", "-c", "kill -KILL $$"})->Wait(), 128 + SIGKILL);
  EXPECT_TRUE(absl::IsNotFound(ChildProcess::Spawn({"/no/such/program"}).status()));
  EXPECT_TRUE(absl::IsPermissionDenied(ChildProcess::Spawn({"/dev/null"}).status()));
}

TEST(ChildProcess, PassesWordsAndStreamsUnchangedInEveryKindOfGroup) {
  for (const ProcessGroup group :
       {ProcessGroup::kInherited, ProcessGroup::kOwn, ProcessGroup::kOwnAndDiesWithParent}) {
    Pipe output = *Pipe::Open();
    ChildProcess child = *ChildProcess::Spawn({"printf", "%s|", "a b", "", "$HOME", "'\"*"},
                                              {.output = output.writer.get(), .group = group});
    EXPECT_EQ(getpgid(child.pid()), group == ProcessGroup::kInherited ? getpgrp() : child.pid());
    EXPECT_EQ(child.Wait(), 0);
    child.Kill();
    EXPECT_EQ(child.Poll(), 0);
    EXPECT_EQ(ReadToEnd(output), "a b||$HOME|'\"*|");
  }
}

TEST(ChildProcess, KillEndsWhatTheLeaderOfAGroupLeftRunning) {
  Pipe output = *Pipe::Open();
  ChildProcess child = *ChildProcess::Spawn(
      {"sh", "-c", "(sleep 30; echo survived) &"},
      {.output = output.writer.get(), .group = ProcessGroup::kOwnAndDiesWithParent});
  EXPECT_EQ(child.Wait(), 0);
  child.Kill();
  EXPECT_EQ(ReadToEnd(output), "");
}

TEST(ChildProcess, AForkedCopyStartsWithSignalsBlockedAndItsParentDoesNot) {
  const auto is_blocked = [] {
    sigset_t mask;
    pthread_sigmask(SIG_SETMASK, nullptr, &mask);
    return sigismember(&mask, SIGTERM);
  };
  const int before = is_blocked();
  EXPECT_EQ(ChildProcess::Fork([&] { _exit(is_blocked()); })->Wait(), 1);
  EXPECT_EQ(is_blocked(), before);
}

}  // namespace
}  // namespace planetrace
