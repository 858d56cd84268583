#include "proto/base/cores.h"

#include <gtest/gtest.h>

#include <map>

#include "proto/base/file.h"

namespace planetrace {
namespace {

std::optional<double> QuotaWithFiles(const std::map<std::string, std::string>& files) {
  const TemporaryFolder root = *TemporaryFolder::Create();
  for (const auto& [name, text] : files) {
    EXPECT_TRUE(CreateFolders((root.path() / name).parent_path()).ok());
    EXPECT_TRUE(ReplaceFile(root.path() / name, text).ok());
  }
  return CpuQuota(root.path());
}

TEST(CpuQuota, IsTheLeastOfTheCgroupAndThoseAboveIt) {
  EXPECT_EQ(QuotaWithFiles({{"proc/self/cgroup", "0::/pods/pod/box\n"},
                            {"sys/fs/cgroup/pods/cpu.max", "800000 100000\n"},
                            {"sys/fs/cgroup/pods/pod/cpu.max", "250000 100000\n"},
                            {"sys/fs/cgroup/pods/pod/box/cpu.max", "max 100000\n"}}),
            2.5);
}

TEST(CpuQuota, IsFoundAtTheTopOfAContainersMountOfVersion1) {
  EXPECT_EQ(QuotaWithFiles({{"proc/self/cgroup", "5:cpuset:/a\n4:cpu,cpuacct:/docker/1f\n0::/\n"},
                            {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n"},
                            {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"}}),
            0.5);
}

TEST(CpuQuota, MayBeAbsent) {
  EXPECT_EQ(QuotaWithFiles({}), std::nullopt);
  EXPECT_EQ(QuotaWithFiles({{"proc/self/cgroup", "4:cpu:/\n"},
                            {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n"},
                            {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"}}),
            std::nullopt);
}

}  // namespace
}  // namespace planetrace
