#pragma once

#include <google/protobuf/io/coded_stream.h>

#include <array>
#include <bit>
#include <cstring>

#include "proto/xplane.pb.h"
#include "proto/xplane/chunk.h"

namespace planetrace {

// Serializes one entry of XLine::events in place. The generated class is several times slower.
class XEventEncoder {
 public:
  // The room that an event needs, and each of its stats besides their text.
  static constexpr size_t kEventBytes = 64;
  static constexpr size_t kStatBytes = 40;

  XEventEncoder(char* room, int64_t type_id, int64_t duration_ps)
      : start_(reinterpret_cast<uint8_t*>(room)), at_(start_ + 2) {
    Put(XEvent::kMetadataIdFieldNumber, kVarint, type_id);
    if (duration_ps != 0) Put(XEvent::kDurationPsFieldNumber, kVarint, duration_ps);
  }

  // For an event that is written before its end is known, with a duration of 0. Protobuf reads a
  // number that is padded to a fixed width, so this leaves room for PaddedDuration's bytes. It
  // must be the last call before Finish, which makes them the event's last.
  static constexpr size_t kPaddedBytes = 9;
  void LeaveRoomForDuration() {
    *at_++ = Tag(XEvent::kDurationPsFieldNumber, kVarint);
    const std::array<char, kPaddedBytes> zero = PaddedDuration(0);
    at_ = std::copy(zero.begin(), zero.end(), at_);
  }
  static std::array<char, kPaddedBytes> PaddedDuration(int64_t duration_ps) {
    std::array<char, kPaddedBytes> bytes{};
    for (size_t i = 0; i < kPaddedBytes; ++i) {
      bytes[i] =
          static_cast<char>((duration_ps >> (7 * i) & 0x7f) | (i + 1 < kPaddedBytes ? 0x80 : 0));
    }
    return bytes;
  }

  // One of these two.
  void SetOffset(int64_t offset_ps) { Put(XEvent::kOffsetPsFieldNumber, kVarint, offset_ps); }
  void SetOccurrences(uint64_t count) { Put(XEvent::kNumOccurrencesFieldNumber, kVarint, count); }

  // For a reference, `bits` is the id of its stat metadata.
  void AddNumber(int64_t key_id, StatKind kind, uint64_t bits) {
    // Two varints are under 128 bytes, so the length takes one byte.
    uint8_t* const head = std::exchange(at_, at_ + 2);
    Put(XStat::kMetadataIdFieldNumber, kVarint, key_id);
    if (kind == StatKind::kDouble) {
      *at_ = Tag(XStat::kDoubleValueFieldNumber, kFixed64);
      at_ = Output::WriteLittleEndian64ToArray(bits, at_ + 1);
    } else if (kind != StatKind::kNone) {
      const int integer_field = kind == StatKind::kInt64 ? int{XStat::kInt64ValueFieldNumber}
                                                         : int{XStat::kUint64ValueFieldNumber};
      Put(kind == StatKind::kRef ? int{XStat::kRefValueFieldNumber} : integer_field, kVarint, bits);
    }
    head[0] = Tag(XEvent::kStatsFieldNumber, kSized);
    head[1] = static_cast<uint8_t>(at_ - head - 2);
  }

  void AddText(int64_t key_id, StatKind kind, absl::string_view text) {
    Put(XEvent::kStatsFieldNumber, kSized,
        2 + Output::VarintSize64(key_id) + Output::VarintSize64(text.size()) + text.size());
    Put(XStat::kMetadataIdFieldNumber, kVarint, key_id);
    Put(kind == StatKind::kBytes ? int{XStat::kBytesValueFieldNumber}
                                 : int{XStat::kStrValueFieldNumber},
        kSized, text.size());
    at_ = std::copy(text.begin(), text.end(), at_);
  }

  size_t size() const { return at_ - start_; }  // So far. Finish may add to its head.

  // Returns the size of it all.
  size_t Finish() {
    const size_t size = at_ - start_ - 2;
    const size_t head_size = 1 + Output::VarintSize64(size);
    if (head_size > 2) std::memmove(start_ + head_size, start_ + 2, size);
    start_[0] = Tag(tensorflow::profiler::XLine::kEventsFieldNumber, kSized);
    Output::WriteVarint64ToArray(size, start_ + 1);
    return head_size + size;
  }

 private:
  using Output = google::protobuf::io::CodedOutputStream;
  using XEvent = tensorflow::profiler::XEvent;
  using XStat = tensorflow::profiler::XStat;
  enum WireType { kVarint = 0, kFixed64 = 1, kSized = 2 };

  static uint8_t Tag(int field, WireType type) { return static_cast<uint8_t>(field << 3 | type); }

  void Put(int field, WireType type, uint64_t value) {
    *at_ = Tag(field, type);
    at_ = Output::WriteVarint64ToArray(value, at_ + 1);
  }

  uint8_t* start_;
  uint8_t* at_;
};

}  // namespace planetrace
