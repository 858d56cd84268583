#include "proto/base/command_line.h"

#include <gmock/gmock.h>

#include <random>

namespace planetrace {
namespace {

TEST(CommandLine, KeepsTheProgramAndWhatItRuns) {
  const std::pair<std::vector<absl::string_view>, absl::string_view> cases[] = {
      {{}, ""},
      {{"./job", "secret", "--token=secret"}, "./job"},
      {{"/opt/my tools/job", "secret"}, "/opt/my tools/job"},
      {{"python"}, "python"},
      {{"python3", "my script.py", "secret"}, "python3 my script.py"},
      {{"/v/bin/python3.13t", "-u", "-X", "key=secret", "-Wignore", "t.py", "-m", "secret"},
       "/v/bin/python3.13t t.py"},
      {{"python", "-um", "vllm.serve", "--api-key", "secret"}, "python -m vllm.serve"},
      {{"python", "-mpip", "secret"}, "python -m pip"},
      {{"python", "-Sc", "login('secret')"}, "python -c"},
      {{"python", "-clogin('secret')"}, "python -c"},
      {{"python", "-", "secret"}, "python -"},
      {{"python", "--check-hash-based-pycs", "never", "--", "t.py", "secret"}, "python t.py"},
      {{"python-tool", "secret"}, "python-tool"},
      {{"bash", "run.sh", "secret"}, "bash run.sh"},
      {{"bash", "-c", "secret"}, "bash"},
      {{"ray::Trainer.step"}, "ray::Trainer.step"},
      {{"gunicorn: worker [app]"}, "gunicorn: worker [app]"},
      {{"serve: main --key secret"}, "serve: main"},
      {{"train --key secret", "more"}, "train"},
      {{"rank0: python t.py secret"}, "rank0: python t.py"},
      {{"python t.py secret"}, "python t.py"},
  };
  for (const auto& [arguments, kept] : cases) EXPECT_EQ(ProgramAndScript(arguments), kept);
  EXPECT_EQ(ProgramAndScriptOfText("python -u t.py --key secret"), "python t.py");
  EXPECT_EQ(ProgramAndScriptOfText("./job secret"), "./job");
}

TEST(CommandLine, NothingAfterTheScriptIsKept) {
  const absl::string_view options[] = {"-u", "-OO", "-Xdev", "-IS", "-Werror"};
  const absl::string_view others[] = {"secret", "-m", "-c", "--", "--key=secret", "secret.py", ""};
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    std::vector<absl::string_view> arguments = {"python"};
    for (size_t i = random() % 4; i > 0; --i) arguments.push_back(options[random() % 5]);
    arguments.emplace_back("train.py");
    for (size_t i = random() % 6; i > 0; --i) arguments.push_back(others[random() % 7]);
    EXPECT_EQ(ProgramAndScript(arguments), "python train.py");
  }
}

}  // namespace
}  // namespace planetrace
