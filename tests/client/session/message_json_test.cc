#include "client/session/message_json.h"

#include <gmock/gmock.h>
#include <google/protobuf/util/json_util.h>
#include <google/protobuf/util/message_differencer.h>

#include <cmath>
#include <random>

#include "proto/session.pb.h"

namespace planetrace {
namespace {

namespace pb = google::protobuf;

// Goes by the descriptor, so that a field of a new type shows here.
void FillAtRandom(std::mt19937_64& random, pb::Message& message) {
  const std::vector<std::string> texts = {"", "a b", "\"\\/\n\t\x01\x7f", "±\u009b<😀>\u2028"};
  const pb::Reflection& in = *message.GetReflection();
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const pb::FieldDescriptor* field = message.GetDescriptor()->field(i);
    for (auto count = random() % (field->is_map() ? 2 : 3); count > 0; --count) {
      const auto put = [&](auto set, auto add, auto value) {
        (in.*(field->is_repeated() ? add : set))(&message, field, value);
      };
      const uint64_t bits = random() >> random() % 64;
      using R = pb::Reflection;
      switch (field->type()) {
        case pb::FieldDescriptor::TYPE_INT32:
          put(&R::SetInt32, &R::AddInt32, static_cast<int32_t>(bits));
          break;
        case pb::FieldDescriptor::TYPE_UINT32:
          put(&R::SetUInt32, &R::AddUInt32, static_cast<uint32_t>(bits));
          break;
        case pb::FieldDescriptor::TYPE_INT64:
          put(&R::SetInt64, &R::AddInt64, static_cast<int64_t>(~bits));
          break;
        case pb::FieldDescriptor::TYPE_UINT64:
          put(&R::SetUInt64, &R::AddUInt64, bits);
          break;
        case pb::FieldDescriptor::TYPE_DOUBLE:
          put(&R::SetDouble, &R::AddDouble,
              bits == 0 ? -INFINITY : 1e9 / static_cast<double>(bits));
          break;
        case pb::FieldDescriptor::TYPE_BOOL:
          put(&R::SetBool, &R::AddBool, bits % 2 == 0);
          break;
        case pb::FieldDescriptor::TYPE_STRING:
          put(&R::SetString, &R::AddString, texts[random() % texts.size()]);
          break;
        case pb::FieldDescriptor::TYPE_MESSAGE:
          FillAtRandom(random, field->is_repeated() ? *in.AddMessage(&message, field)
                                                    : *in.MutableMessage(&message, field));
          break;
        default:
          FAIL() << "message_json.h does not know the type of " << field->full_name();
      }
    }
  }
}

TEST(MessageJson, AgreesWithProtobufBothWays) {
  std::mt19937_64 random(1);
  for (int round = 0; round < 200; ++round) {
    v1::Manifest made;
    FillAtRandom(random, made);
    v1::Manifest by_protobuf;
    ASSERT_TRUE(pb::util::JsonStringToMessage(ToJson(made), &by_protobuf).ok()) << ToJson(made);
    ASSERT_TRUE(pb::util::MessageDifferencer::Equals(by_protobuf, made)) << ToJson(made);

    pb::util::JsonPrintOptions options;
    options.preserve_proto_field_names = round % 2 == 0;
    std::string json;
    ASSERT_TRUE(pb::util::MessageToJsonString(made, &json, options).ok());
    for (const std::string& text : {json, ToJson(made)}) {
      v1::Manifest read;
      ASSERT_TRUE(FromJson(text, read).ok()) << text;
      ASSERT_TRUE(pb::util::MessageDifferencer::Equals(read, made)) << text;
    }
  }
}

TEST(MessageJson, WritesDefaultsAndNoControlCharacters) {
  v1::Process process;
  process.set_command("\033[2J\u009b±");
  EXPECT_THAT(ToJson(process), testing::AllOf(testing::HasSubstr("\n \"events\": \"0\",\n"),
                                              testing::HasSubstr("\"\\u001b[2J\\u009b±\""),
                                              testing::Not(testing::HasSubstr("exit"))));
}

TEST(MessageJson, TakesWhatOtherWritersMayWrite) {
  v1::Manifest read;
  ASSERT_TRUE(
      FromJson(R"({"start_ns": 1e9, "format_version": "1", "hosts": null, "x": [{}]})", read).ok());
  EXPECT_EQ(read.start_ns(), 1'000'000'000);
  EXPECT_EQ(read.format_version(), 1U);
}

TEST(MessageJson, NamesWhatIsWrong) {
  const auto error = [](const std::string& json) {
    v1::Manifest read;
    return std::string(FromJson(json, read).message());
  };
  EXPECT_EQ(error(R"({"format_version": -1})"), "its 'format_version' is no uint32");
  EXPECT_EQ(error(R"({"start_ns": "9223372036854775808"})"), "its 'start_ns' is no int64");
  EXPECT_EQ(error(R"({"hosts": [{"name": 1}]})"), "its 'name' is no string");
  EXPECT_EQ(error(R"({"hosts": {}})"), "its 'hosts' is no list");
  EXPECT_EQ(error("[]"), "it is no JSON object");
  EXPECT_THAT(error(std::string(1'000'000, '[')), testing::StartsWith("at byte 1000000"));
}

}  // namespace
}  // namespace planetrace
