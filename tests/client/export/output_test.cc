// The bytes that exports write by hand, against the libraries that read them.
#include <gtest/gtest.h>
#include <rapidjson/document.h>
#include <zlib.h>

#include <random>

#include "client/export/chrome_export.h"
#include "client/export/json_text.h"
#include "proto/base/file.h"
#include "proto/xplane/vocabulary.h"
#include "tests/support/session_builder.h"

namespace planetrace {
namespace {

// Of one gzip stream, which must end with the data.
std::string Inflated(std::string data, size_t size) {
  std::string text(size + 1, '\0');
  z_stream stream{};
  inflateInit2(&stream, 16 + MAX_WBITS);
  stream.next_in = reinterpret_cast<Bytef*>(data.data());
  stream.avail_in = data.size();
  stream.next_out = reinterpret_cast<Bytef*>(text.data());
  stream.avail_out = text.size();
  EXPECT_EQ(inflate(&stream, Z_FINISH), Z_STREAM_END);
  EXPECT_EQ(stream.avail_in, 0);
  text.resize(stream.total_out);
  inflateEnd(&stream);
  return text;
}

TEST(OutputFile, KeepsAnyBytesInOrderAcrossBlocks) {
  const TemporaryFolder folder = *TemporaryFolder::Create();
  std::mt19937 random(1);
  for (const size_t pieces : {0, 1, 60}) {
    for (const bool compresses : {false, true}) {
      const auto output = *OutputFile::Create(folder.path() / "out", compresses);
      std::string expected;
      for (size_t i = 0; i < pieces; ++i) {
        std::string piece(random() % (size_t{1} << (i % 23)), static_cast<char>(i));
        for (size_t at = 0; at < piece.size(); at += i % 7 == 0 ? 1 : 50) {
          piece[at] = static_cast<char>(random());
        }
        if (random() % 2 == 0) {
          output->Write(piece);
        } else {
          output->Advance(std::copy(piece.begin(), piece.end(), output->Reserve(piece.size() + 9)));
        }
        expected += piece;
      }
      ASSERT_TRUE(output->Commit().ok());
      EXPECT_EQ(output->bytes_written(), expected.size());
      const std::string bytes = *ReadFile(folder.path() / "out", 1 << 30);
      EXPECT_TRUE((compresses ? Inflated(bytes, expected.size()) : bytes) == expected);
    }
  }
}

TEST(OutputFile, ReportsAFailureOfAnotherThread) {
  const auto output = *OutputFile::Create("/dev/full");
  for (int i = 0; i < 5; ++i) output->Write(std::string(1 << 20, 'x'));
  EXPECT_FALSE(output->status().ok());
  EXPECT_NE(output->Commit().message().find("cannot write /dev/full"), absl::string_view::npos);
}

TEST(JsonText, WritesWhatAParserReadsBack) {
  const TemporaryFolder folder = *TemporaryFolder::Create();
  std::mt19937_64 random(1);
  std::vector<std::pair<std::string, int64_t>> items = {{"", INT64_MIN}, {"é", INT64_MAX}};
  for (int i = 0; i < 2000; ++i) {
    std::string text(random() % (i % 100 == 0 ? 20'000 : 8), ' ');
    for (char& letter : text) letter = static_cast<char>(random() % 128);
    items.emplace_back(text, static_cast<int64_t>(random()) >> (i % 64));
  }
  const auto output = *OutputFile::Create(folder.path() / "out");
  {
    JsonText json(*output);
    json.Raw("[");
    for (const auto& [text, number] : items) json.String(text).Raw(",").Int(number).Raw(",");
    json.Time(1'000'001).Raw(",").Time(20'000).Raw("]");
  }
  ASSERT_TRUE(output->Commit().ok());
  const std::string bytes = *ReadFile(folder.path() / "out", 1 << 30);
  EXPECT_TRUE(bytes.ends_with(",1.000001,0.020]"));
  rapidjson::Document parsed;
  ASSERT_FALSE(parsed.Parse(bytes.c_str()).HasParseError());
  for (rapidjson::SizeType i = 0; i < items.size(); ++i) {
    EXPECT_EQ(std::string(parsed[2 * i].GetString(), parsed[2 * i].GetStringLength()),
              items[i].first);
    EXPECT_EQ(parsed[2 * i + 1].GetInt64(), items[i].second);
  }
}

TEST(ChromeExport, FindsALaunchAmongVeryManyStatsAndOneNameInTwoCategories) {
  SessionBuilder builder;
  builder.AddHost("node");
  builder.AddProcess(7, 0);
  std::vector<NamedStat> stats(300, {"filler", StatValue::Int(0)});
  stats.push_back({stat::kCorrelationId, StatValue::Int(5)});
  ChunkBuilder host(kHostPlane);
  ChunkBuilder gpu("/device:GPU:0");
  host.Add(host.RunOf({7, LineKind::kScopes, "", SessionBuilder::kStartNs}), 0, 9000, "same", {});
  host.Add(host.RunOf({7, LineKind::kCudaApi, "", SessionBuilder::kStartNs}), 1, 9, "same", stats);
  gpu.Add(gpu.RunOf({1, LineKind::kStream, "", SessionBuilder::kStartNs}), 20, 9, "gemm", stats);
  builder.AddChunk(host.Finish());
  builder.AddChunk(gpu.Finish());
  Session session = builder.Open();
  ASSERT_TRUE(ExportChrome(session, builder.scratch() / "out").ok());
  const std::string json = *ReadFile(builder.scratch() / "out", 1 << 30);
  for (const char* part : {R"("cat":"user_annotation","name":"same")",
                           R"("cat":"cuda_runtime","name":"same")", R"("ph":"f","cat":"ac2g")"}) {
    EXPECT_NE(json.find(part), std::string::npos) << part;
  }
}

}  // namespace
}  // namespace planetrace
