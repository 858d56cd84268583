#include "proto/base/address.h"

#include <gmock/gmock.h>

#include "proto/base/status.h"

namespace planetrace {
namespace {

SocketAddress Ip(const std::string& number) { return Resolve({number, 1})->front(); }

TEST(Address, ReadsEveryWayOfWritingOne) {
  const std::pair<const char*, const char*> cases[] = {
      {"node-1", "node-1:7431"},    {" a.b.example:80 ", "a.b.example:80"},
      {"10.0.0.1:0", "10.0.0.1:0"}, {"::1", "[::1]:7431"},
      {"[::1]", "[::1]:7431"},      {"[fe80::1%eth0]:9", "[fe80::1%eth0]:9"}};
  for (const auto& [text, expected] : cases) {
    EXPECT_EQ(ParseAddress(text, 7431).value_or(Address()).ToString(), expected);
  }
}

TEST(Address, RefusesWhatIsNone) {
  for (const char* text : {"", ":80", "a:", "a:b", "a:65536", "a:99999999999", "[::1", "[a]",
                           "http://a", "-a", "a b", "a;b"}) {
    EXPECT_TRUE(absl::IsInvalidArgument(ParseAddress(text, 1).status())) << text;
  }
}

TEST(Address, KnowsLoopbackAndWildcards) {
  for (const char* number : {"127.0.0.1", "127.9.9.9", "::1", "::ffff:127.0.0.1"}) {
    EXPECT_TRUE(Ip(number).IsLoopback()) << number;
  }
  for (const char* number : {"0.0.0.0", "::", "128.0.0.1", "::2", "7f00::1"}) {
    EXPECT_FALSE(Ip(number).IsLoopback()) << number;
  }
  EXPECT_TRUE(Ip("0.0.0.0").IsWildcard());
  EXPECT_TRUE(Ip("::").IsWildcard());
  EXPECT_FALSE(Ip("::1").IsWildcard());
}

TEST(Address, ALongSocketPathNamesTheLimit) {
  EXPECT_THAT(MessageOf(SocketAddress::OfUnixPath(std::string(200, 'x')).status()),
              testing::HasSubstr("shorter runtime folder"));
}

TEST(Network, HoldsExactlyItsRange) {
  const Network network = *Network::Parse("10.16.0.0/12");
  EXPECT_TRUE(network.Contains(Ip("10.31.255.255")));
  EXPECT_TRUE(network.Contains(Ip("::ffff:10.16.0.1")));
  EXPECT_FALSE(network.Contains(Ip("10.32.0.0")));
  EXPECT_FALSE(network.Contains(Ip("10.15.255.255")));
  EXPECT_FALSE(network.Contains(Ip("a10::")));
  EXPECT_TRUE(Network::Parse("fd00::/8")->Contains(Ip("fd12::1")));
  EXPECT_FALSE(Network::Parse("::/0")->Contains(Ip("::ffff:127.0.0.1")));
  EXPECT_FALSE(Network::Parse("10.0.0.1")->Contains(Ip("10.0.0.2")));
  for (const char* text : {"", "ten", "10.0.0.0/33", "10.0.0.0/", "10.0.0.0/-1", "10.0/8"}) {
    EXPECT_FALSE(Network::Parse(text).ok()) << text;
  }
}

}  // namespace
}  // namespace planetrace
