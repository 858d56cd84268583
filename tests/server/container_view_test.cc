#include "server/capture/container_view.h"

#include <gtest/gtest.h>

#include <string>

namespace planetrace {
namespace {

TEST(UidInside, FollowsTheRanges) {
  constexpr char kMap[] = "         0       1234          1\n         1     100000      65536\n";
  EXPECT_EQ(UidInside(kMap, 1234), 0);
  EXPECT_EQ(UidInside(kMap, 165535), 65536);
  EXPECT_EQ(UidInside(kMap, 165536), std::nullopt);
  EXPECT_EQ(UidInside(kMap, 0), std::nullopt);
  EXPECT_EQ(UidInside("", 0), std::nullopt);
}

TEST(SeesFolder, FollowsBindsAndWhatCoversThem) {
  const std::string host =
      "21 1 8:1 / / rw - ext4 /dev/sda1 rw\n22 21 0:25 / /run rw - tmpfs t rw\n";
  const std::string fresh = "30 22 0:60 / /run rw - tmpfs t rw\n";
  EXPECT_TRUE(SeesFolder(host, host, "/run/planetrace"));
  EXPECT_FALSE(SeesFolder(host + fresh, host, "/run/planetrace"));
  EXPECT_TRUE(SeesFolder(host + fresh, host, "/runs/planetrace"));
  EXPECT_TRUE(
      SeesFolder(host + fresh + "31 30 0:25 /a\\040b /run/c ro - tmpfs t rw\n", host, "/run/a b"));
  EXPECT_FALSE(SeesFolder("40 1 8:1 /images/one / rw - ext4 /dev/sda1 rw\n", host, "/tmp/pt"));
  EXPECT_TRUE(SeesFolder("", host, "/tmp/pt"));
}

}  // namespace
}  // namespace planetrace
