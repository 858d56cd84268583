#include "tracer/abi/process_stat.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <random>
#include <string>

namespace planetrace::abi {
namespace {

// Each field from the fourth on holds its own number.
std::string StatLineWithName(const std::string& name) {
  std::string line = "77 (" + name + ") S";
  for (int field = 4; field <= 52; ++field) line += " " + std::to_string(field);
  return line + "\n";
}

TEST(ProcessStat, ReadsThisProcess) {
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  const ProcessStat stat = ParseProcessStat(line).value();
  EXPECT_EQ(stat.pid, getpid());
  EXPECT_EQ(stat.parent_pid, getppid());
  EXPECT_EQ(stat.process_group, getpgrp());
  EXPECT_GE(stat.threads, 1);
}

TEST(ProcessStat, FindsEachFieldWhateverTheName) {
  constexpr std::string_view kLetters = "() \n1Z";
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    std::string name(random() % 16, ' ');
    for (char& letter : name) letter = kLetters[random() % kLetters.size()];
    const std::string line = StatLineWithName(name);
    const ProcessStat stat = ParseProcessStat(line).value();
    ASSERT_EQ(stat.name, name);
    ASSERT_EQ(stat.state, 'S');
    ASSERT_EQ(std::tuple(stat.pid, stat.parent_pid, stat.process_group, stat.session, stat.flags),
              std::tuple(77, 4, 5, 6, 9U));
    ASSERT_EQ(std::tuple(stat.minor_faults, stat.major_faults, stat.user_ticks, stat.system_ticks),
              std::tuple(10U, 12U, 14U, 15U));
    ASSERT_EQ(std::tuple(stat.threads, stat.start_ticks, stat.virtual_bytes, stat.resident_pages),
              std::tuple(20, 22U, 23U, 24));
  }
}

TEST(ProcessStat, RefusesTextThatIsCutShortOrWrong) {
  std::string line = StatLineWithName("job");
  for (size_t size = 0; size <= line.find(" 25"); ++size) {
    EXPECT_FALSE(ParseProcessStat({line.data(), size})) << size;
  }
  EXPECT_FALSE(ParseProcessStat(line.replace(line.find(" 22"), 3, " 2x")));
}

}  // namespace
}  // namespace planetrace::abi
