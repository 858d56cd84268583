#include "client/import/nsight/nsight_payloads.h"

#include <cstring>

#include "absl/strings/match.h"

namespace planetrace {
namespace {

constexpr struct {
  absl::string_view name;
  std::optional<int64_t> NcclArguments::*member;
  size_t size;
} kNcclArguments[] = {{"NCCL communicator ID", &NcclArguments::communicator, 8},
                      {"Message size [bytes]", &NcclArguments::bytes, 8},
                      {"Peer rank", &NcclArguments::peer, 4},
                      {"Rank", &NcclArguments::rank, 4},
                      {"No. of ranks", &NcclArguments::size, 4}};

struct PayloadHeader {
  uint64_t domain;
  uint64_t schema;
  uint64_t size;
  uint64_t offset;  // Of the payload, from the start of this.
};

}  // namespace

NcclPayloads::NcclPayloads(SqliteFile& file) {
  constexpr size_t kMaxEntries = 1 << 16;
  size_t entries = 0;
  file.Visit({"NVTX_PAYLOAD_SCHEMA_ENTRIES", {"domainId", "schemaId", "idx", "name", "offset"}},
             [&](const SqliteRow& row) {
               const auto number = [&](absl::string_view column) {
                 return row.Integer(column).value_or(0);
               };
               for (const auto& known : kNcclArguments) {
                 if (row.Text("name") != known.name || ++entries > kMaxEntries) continue;
                 schemas_[{number("domainId"), number("schemaId")}][number("idx") % 64] = {
                     known.member, static_cast<uint64_t>(number("offset")), known.size};
               }
             });
}

void NcclPayloads::ReadBlob(absl::string_view blob, NcclArguments& arguments) const {
  PayloadHeader header{};
  if (blob.size() < sizeof header) return;
  memcpy(&header, blob.data(), sizeof header);
  const auto schema = schemas_.find({header.domain, header.schema});
  if (schema == schemas_.end() || header.offset > blob.size()) return;
  const absl::string_view payload = blob.substr(header.offset, header.size);
  for (const auto& [index, entry] : schema->second) {
    if (entry.offset > payload.size() || entry.size > payload.size() - entry.offset) continue;
    int64_t value = 0;
    memcpy(&value, payload.data() + entry.offset, entry.size);
    arguments.*entry.member = value;
  }
}

NcclArguments NcclPayloads::Read(absl::string_view blob, absl::string_view json) {
  NcclArguments arguments;
  ReadBlob(blob, arguments);
  if (!absl::StartsWith(json, "{") || !parser_.Parse(std::string(json).c_str()).ok()) {
    return arguments;
  }
  for (const JsonField& field : parser_.fields()) {
    const StatValue value = field.ToStat();
    for (const auto& known : kNcclArguments) {
      if (field.key != known.name || !value.is_integer()) continue;
      arguments.*known.member = static_cast<int64_t>(value.bits);
    }
  }
  return arguments;
}

}  // namespace planetrace
