// Hand-made records, as an agent writes them.
#pragma once

#include <string>

#include "tracer/abi/gpu_records.h"

namespace planetrace {

template <typename Part>
std::string BytesOf(const Part& part) {
  return {reinterpret_cast<const char*>(&part), sizeof part};
}

inline std::string PaddedText(std::string text) {
  text.resize(abi::Padded(text.size()));
  return text;
}

// `value` is the id of a name, with any level above it.
inline std::string ShortRecord(abi::RecordType type, uint16_t depth, uint64_t ticks,
                               uint32_t value = 1, abi::Track track = abi::Track::kScopes) {
  return BytesOf(abi::RecordHead{type, track, depth, value, ticks});
}

struct WideOptions {
  abi::Track track = abi::Track::kScopes;
  uint16_t depth = 0;
  uint16_t level = 0;
  std::string key;  // Of one text argument, if it is not empty.
  std::string text;
};

inline std::string WideRecordOf(abi::RecordType type, uint64_t ticks, uint64_t id,
                                const std::string& name, const WideOptions& options = {}) {
  std::string body =
      BytesOf(abi::WideBody{id, static_cast<uint32_t>(name.size()),
                            static_cast<uint16_t>(options.level << abi::kWideLevelShift),
                            !options.key.empty()}) +
      PaddedText(name);
  if (!options.key.empty()) {
    body += BytesOf(abi::ArgHead{abi::ArgType::kText, static_cast<uint16_t>(options.key.size()),
                                 static_cast<uint32_t>(options.text.size())}) +
            PaddedText(options.key + options.text);
  }
  const auto size = static_cast<uint32_t>(sizeof(abi::RecordHead) + body.size());
  return BytesOf(abi::RecordHead{type, options.track, options.depth, size, ticks}) + body;
}

// One of the structs of gpu_records.h, followed by its name.
template <typename Record>
std::string GpuRecordOf(abi::RecordType type, Record record, uint64_t ticks,
                        const std::string& name) {
  const auto size = static_cast<uint32_t>(sizeof record + abi::Padded(name.size()));
  record.head = {type, abi::Track::kScopes, 0, size, ticks};
  record.name_size = static_cast<uint32_t>(name.size());
  return BytesOf(record) + PaddedText(name);
}

}  // namespace planetrace
