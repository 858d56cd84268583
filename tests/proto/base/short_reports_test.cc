#include "proto/base/short_reports.h"

#include <gmock/gmock.h>

#include <random>

namespace planetrace {
namespace {

TEST(ShortReports, TheClientEndsUpWithEachReportFromAFractionOfTheBytes) {
  std::mt19937 random(5);
  v1::CaptureReport truth;
  v1::Host& host = *truth.mutable_host();
  host.set_name("node");
  ReportShortener shortener;
  v1::CaptureReport known;
  size_t whole_bytes = 0;
  size_t sent_bytes = 0;
  for (int round = 0; round < 200; ++round) {
    if (round == 0 || random() % 40 == 0) {
      v1::Process& process = *host.add_processes();
      process.set_id(host.processes_size());
      process.set_command(std::string(100, 'x'));
    }
    v1::Process& one = *host.mutable_processes(static_cast<int>(random() % host.processes_size()));
    one.set_events(one.events() + random() % 1000);
    one.set_dropped(one.dropped() + random() % 2);
    if (random() % 50 == 0) one.mutable_exit()->set_signal(round);
    if (round == 190) (*one.mutable_counts())["late"] = 1;
    truth.set_finished(round >= 190);
    truth.set_spool_bytes(round);

    v1::CaptureReport sent = truth;
    shortener.Shorten(sent);
    UpdateReport(sent, known);
    ASSERT_EQ(known.DebugString(), truth.DebugString());
    whole_bytes += truth.ByteSizeLong();
    sent_bytes += sent.ByteSizeLong();
  }
  EXPECT_LT(sent_bytes, whole_bytes / 4);
}

}  // namespace
}  // namespace planetrace
