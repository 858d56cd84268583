#include "server/agents/slurm_job.h"

#include <gtest/gtest.h>

#include <fstream>

#include "absl/strings/str_cat.h"

namespace planetrace {
namespace {

using std::string_literals::operator""s;

class SlurmJobTest : public testing::Test {
 protected:
  ~SlurmJobTest() override { std::filesystem::remove_all(proc_); }

  void Write(pid_t pid, const char* file, const std::string& text) const {
    std::filesystem::create_directories(proc_ / absl::StrCat(pid));
    std::ofstream(proc_ / absl::StrCat(pid) / file) << text;
  }
  void AddProcess(pid_t pid, const char* name, pid_t parent) const {
    Write(pid, "stat",
          absl::StrCat(pid, " (", name, ") S ", parent,
                       " 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 1 0 0 0 0 0\n"));
  }

  const std::filesystem::path proc_ = absl::StrCat(testing::TempDir(), "slurm-proc-", getpid());
};

TEST_F(SlurmJobTest, ReadsBothVersionsOfCgroups) {
  const std::pair<const char*, const char*> cases[] = {
      {"5:cpu:/system.slice/slurmd.service\n4:freezer:/slurm/uid_1000/job_42/step_0\n", "42"},
      {"4:memory:/slurm_node1/uid_0/job_7\n3:cpu:/\n", "7"},
      {"0::/system.slice/slurmstepd.scope/job_4243/step_batch/user/task_0/job_1\n", "4243"},
      {"5:cpu:/system.slice/slurmd.service\n4:memory:/ci/job_42\n", ""},
      {"0::/system.slice/slurmstepd.scope/job_42x/step_0\n", ""}};
  for (const auto& [cgroup, job] : cases) {
    Write(9, "cgroup", cgroup);
    EXPECT_EQ(SlurmJobAround(proc_, 9), job) << cgroup;
  }
}

TEST_F(SlurmJobTest, ReadsTheTitleOfAnAncestor) {
  AddProcess(9, "python", 8);
  AddProcess(8, "bash", 7);
  AddProcess(7, "slurmstepd", 1);
  Write(8, "cmdline", "slurmstepd: [1.0]");
  Write(7, "cmdline", "slurmstepd: [42.batch]\0\0"s);
  EXPECT_EQ(SlurmJobAround(proc_, 9), "42");
}

TEST_F(SlurmJobTest, TakesTheNearestEnvironment) {
  AddProcess(9, "python", 8);
  AddProcess(8, "bash", 7);
  AddProcess(7, "bash", 9);  // Pids that are used again can make a circle.
  Write(9, "environ", "OLD_SLURM_JOB_ID=1\0NOTE=\xff\nSLURM_JOB_ID=2\0"s);
  EXPECT_EQ(SlurmJobInEnvironment(proc_, 9), "");
  Write(8, "environ", "A=\xff\0SLURM_JOB_ID=42\0"s);
  Write(7, "environ", "SLURM_JOB_ID=3\0"s);
  EXPECT_EQ(SlurmJobInEnvironment(proc_, 9), "42");
}

TEST(SlurmJobInName, IsTheWholeFirstPart) {
  EXPECT_EQ(SlurmJobInName("slurm-42"), "42");
  EXPECT_EQ(SlurmJobInName("slurm-42/gpu01:29500"), "42");
  EXPECT_EQ(SlurmJobInName("slurm-42:29500"), "");
  EXPECT_EQ(SlurmJobInName("pbs-1/slurm-42"), "");
}

}  // namespace
}  // namespace planetrace
