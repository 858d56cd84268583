#include "client/import/xspace/wire_reader.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/unknown_field_set.h>
#include <google/protobuf/wire_format_lite.h>

#include <algorithm>

#include "proto/base/text.h"

namespace planetrace {
namespace {

// `bytes` encode a message of that type, which must not hold itself. False if they are malformed.
bool RepairStrings(const google::protobuf::Descriptor& type, std::string& bytes) {
  using google::protobuf::FieldDescriptor;
  google::protobuf::UnknownFieldSet fields;
  if (!fields.ParseFromString(bytes)) return false;
  for (int i = 0; i < fields.field_count(); ++i) {
    google::protobuf::UnknownField& field = *fields.mutable_field(i);
    const FieldDescriptor* known = type.FindFieldByNumber(field.number());
    if (known == nullptr || field.type() != google::protobuf::UnknownField::TYPE_LENGTH_DELIMITED)
      continue;
    std::string& content = *field.mutable_length_delimited();
    if (known->type() == FieldDescriptor::TYPE_STRING) content = ValidUtf8(content);
    if (known->message_type() != nullptr && !RepairStrings(*known->message_type(), content)) {
      return false;
    }
  }
  return fields.SerializeToString(&bytes);
}

}  // namespace

bool ParseRepairingText(absl::string_view bytes, google::protobuf::Message& message) {
  if (message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) return true;
  std::string repaired(bytes);
  return RepairStrings(*message.GetDescriptor(), repaired) && message.ParseFromString(repaired);
}

bool WireReader::Next(Field& field) {
  using Wire = google::protobuf::internal::WireFormatLite;
  constexpr uint64_t kMaxHeadBytes = 15;  // A tag and a varint.
  if (state_ != State::kGood || at_ == end_) return false;
  const absl::string_view head = Read({at_, std::min(at_ + kMaxHeadBytes, end_)});
  if (state_ != State::kGood) return false;
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(head.data()),
                                               static_cast<int>(head.size()));
  const uint32_t tag = input.ReadTagNoLastTag();
  const Wire::WireType type = Wire::GetTagWireType(tag);
  field = {Wire::GetTagFieldNumber(tag), type == Wire::WIRETYPE_LENGTH_DELIMITED, 0, at_};
  uint64_t size = type == Wire::WIRETYPE_FIXED64 ? 8 : type == Wire::WIRETYPE_FIXED32 ? 4 : 0;
  if (field.number == 0 || (size == 0 && !field.is_sized && type != Wire::WIRETYPE_VARINT)) {
    return Fail(State::kMalformed);
  }
  if (size == 0 && !input.ReadVarint64(field.is_sized ? &size : &field.value)) {
    return Fail(head.size() < kMaxHeadBytes ? State::kCut : State::kMalformed);
  }
  const uint64_t begin = at_ + input.CurrentPosition();
  field.content = {begin, begin + size};
  if (size > end_ - begin) return Fail(State::kCut);
  at_ = field.content.end;
  return true;
}

absl::string_view WireReader::Read(Extent extent) {
  const uint64_t size = extent.end - extent.begin;
  if (extent.begin < buffer_offset_ || extent.end > buffer_offset_ + buffer_.size()) {
    buffer_offset_ = extent.begin;
    buffer_.resize(std::max(size, std::min<uint64_t>(buffer_bytes_, end_ - extent.begin)));
    if (!file_->ReadAt(buffer_offset_, buffer_.size(), buffer_.data()).ok()) {
      state_ = State::kUnreadable;
      buffer_.clear();
      return {};
    }
  }
  return {buffer_.data() + (extent.begin - buffer_offset_), size};
}

}  // namespace planetrace
