#include "client/discovery/host_list.h"

#include <gmock/gmock.h>

#include "absl/strings/str_join.h"
#include "proto/base/status.h"

namespace planetrace {
namespace {

using testing::HasSubstr;

// The addresses, or the error.
std::string HostsOfList(absl::string_view text) {
  HostList hosts(1);
  const absl::Status status = hosts.Add(text);
  return status.ok() ? absl::StrJoin(hosts.Unique(), " ") : MessageOf(status);
}

std::string HostsOfFile(absl::string_view content) {
  HostList hosts(1);
  const absl::Status status = hosts.AddFile(content, "hosts");
  return status.ok() ? absl::StrJoin(hosts.Unique(), " ") : MessageOf(status);
}

TEST(HostList, ExpandsSlurmRanges) {
  EXPECT_EQ(HostsOfList("gpu[08-10,20]"), "gpu08:1 gpu09:1 gpu10:1 gpu20:1");
  EXPECT_EQ(HostsOfList("n[9-10]:7,login"), "n9:7 n10:7 login:1");
  EXPECT_EQ(HostsOfList("r[1-2]n[1,3].ib"), "r1n1.ib:1 r1n3.ib:1 r2n1.ib:1 r2n3.ib:1");
  EXPECT_EQ(HostsOfList("10.0.0.[1-2]:[80-81]"), "10.0.0.1:80 10.0.0.1:81 10.0.0.2:80 10.0.0.2:81");
}

TEST(HostList, TellsIpv6FromRanges) {
  EXPECT_EQ(HostsOfList("[::1]:7431, ::2 [fd00::1],[::3]:[5-6]"),
            "[::1]:7431 [::2]:1 [fd00::1]:1 [::3]:5 [::3]:6");
}

TEST(HostList, NamesEachAddressOnce) { EXPECT_EQ(HostsOfList("a,A:1,,a:2, a"), "a:1 a:2"); }

TEST(HostList, RefusesBadRangesByName) {
  EXPECT_THAT(HostsOfList("gpu[5-2]"), HasSubstr("'5-2' is not a rising range"));
  EXPECT_THAT(HostsOfList("gpu[a-c]"), HasSubstr("'a-c'"));
  EXPECT_THAT(HostsOfList("gpu[]"), HasSubstr("range"));
  EXPECT_THAT(HostsOfList("gpu[1-2"), HasSubstr("'gpu[1-2' is not an address"));
  EXPECT_THAT(HostsOfList("gpu:0"), HasSubstr("port 0"));
}

TEST(HostList, StopsAtTheLimit) {
  EXPECT_THAT(HostsOfList("a[0-999999999999]b[0-999999999]"), HasSubstr("65,536 hosts"));
  std::string deep = "n";
  for (int i = 0; i < 100'000; ++i) deep += "[1]";
  EXPECT_THAT(HostsOfList(deep), HasSubstr("not an address"));
}

TEST(HostList, UntidyFilesReadLikeCleanOnes) {
  for (const char* content :
       {"a\nb:7431\n", "\uFEFFa\r\nb:7431", "a\rb:7431\r",
        "# the job\n\n  a  # first\n\t\nb:7431\n", "a slots=8 max_slots = 8\nb:7431\tslots=8\n",
        "a\na\na\nb:7431\n", "a 8\nb:7431 8\n", "me@a\nme@b:7431\n", "\"a\",\"b:7431\",\n"}) {
    EXPECT_EQ(HostsOfFile(content), "a:1 b:7431") << content;
  }
}

TEST(HostList, UnclearFilesNameTheLine) {
  EXPECT_THAT(HostsOfFile("a\r\n\r\nb:8\r\n"), HasSubstr("hosts line 3: 'b:8' is unclear"));
  EXPECT_THAT(HostsOfFile("a 7431\n"), HasSubstr("line 1: if 7431 is a port"));
  EXPECT_THAT(HostsOfFile("a\nb/c\n"), HasSubstr("line 2: 'b/c' is not an address"));
  EXPECT_THAT(HostsOfFile("# nobody\n"), HasSubstr("names no host"));
  EXPECT_THAT(HostsOfFile({"\xFF\xFE"
                           "a\0",
                           4}),
              HasSubstr("UTF-16"));
}

}  // namespace
}  // namespace planetrace
