#include "client/export/xspace_writer.h"

#include <google/protobuf/io/coded_stream.h>

#include "proto/base/status.h"
#include "proto/base/text.h"

namespace planetrace {
namespace {

using google::protobuf::io::CodedOutputStream;

using tensorflow::profiler::XEventMetadata;

using tensorflow::profiler::XPlane;
using tensorflow::profiler::XSpace;

using tensorflow::profiler::XStatMetadata;

constexpr size_t kMaxTableBytes = 16 << 20;
constexpr size_t kMaxRenumberedTypes = 1 << 20;
constexpr int64_t kMaxDenseTypeId = 1 << 25;
constexpr size_t kDenseSlack = 1 << 12;

enum WireType { kVarint = 0, kSized = 2 };

std::string Field(int field, WireType type, uint64_t value) {
  uint8_t bytes[11] = {static_cast<uint8_t>(field << 3 | type)};  // A tag and a varint.
  return {bytes, CodedOutputStream::WriteVarint64ToArray(value, bytes + 1)};
}

std::string MapEntry(int field, int64_t id, const google::protobuf::Message& value) {
  const std::string bytes = value.SerializeAsString();
  const std::string head = Field(1, kVarint, id) + Field(2, kSized, bytes.size());
  return absl::StrCat(Field(field, kSized, head.size() + bytes.size()), head, bytes);
}

}  // namespace

int64_t XSpaceWriter::Plane::StatId(absl::string_view name, absl::string_view description) {
  if (stats_.bytes() > kMaxTableBytes) stats_.Clear();
  return stats_.Intern(name, [&] {
    XStatMetadata metadata;
    metadata.set_id(++last_stat_id_);
    metadata.set_name(ValidUtf8(name));
    metadata.set_description(std::string(description));
    spill_.Append(*metadata_, MapEntry(XPlane::kStatMetadataFieldNumber, last_stat_id_, metadata));
    return last_stat_id_;
  });
}

int64_t XSpaceWriter::Plane::TypeId(absl::string_view name, absl::string_view display_name) {
  if (types_.bytes() > kMaxTableBytes) types_.Clear();
  const auto define = [&] {
    XEventMetadata metadata;
    metadata.set_name(std::string(name));
    metadata.set_display_name(std::string(display_name));
    return static_cast<uint32_t>(DefineType(metadata, NewTypeId()));
  };
  // No valid UTF-8 holds the separator.
  return display_name.empty() ? types_.Intern(name, define)
                              : types_.Intern(absl::StrCat(name, "\xff", display_name), define);
}

int64_t XSpaceWriter::Plane::ImportType(XEventMetadata metadata) {
  const size_t content = std::hash<std::string>()(metadata.SerializeAsString());
  const int64_t id = metadata.id();
  const uint32_t short_hash = static_cast<uint32_t>(content) | 1;
  uint32_t& owner = HashAt(id);
  if (owner == short_hash) return id;
  if (owner == 0 && (id <= 0 || id > last_type_id_)) {
    owner = short_hash;
    return DefineType(metadata, id);
  }
  if (renumbered_.size() >= kMaxRenumberedTypes) renumbered_.clear();
  const auto [entry, is_new] = renumbered_.try_emplace(content);
  if (is_new) entry->second = DefineType(metadata, NewTypeId());
  return entry->second;
}

uint32_t& XSpaceWriter::Plane::HashAt(int64_t id) {
  if (id < 0 || id > kMaxDenseTypeId) return sparse_hashes_[id];
  // One stray id must not cost each of many planes the whole table.
  const auto index = static_cast<size_t>(id);
  if (index > 2 * dense_hashes_.size() + kDenseSlack || sparse_hashes_.contains(id))
    return sparse_hashes_[id];
  if (index >= dense_hashes_.size()) dense_hashes_.resize(index + 1);
  return dense_hashes_[index];
}

int64_t XSpaceWriter::Plane::DefineType(XEventMetadata& metadata, int64_t id) {
  metadata.set_id(id);
  spill_.Append(*metadata_, MapEntry(XPlane::kEventMetadataFieldNumber, id, metadata));
  return id;
}

int64_t XSpaceWriter::Plane::NewTypeId() {
  do {
    ++last_type_id_;
  } while (sparse_hashes_.contains(last_type_id_) ||
           (last_type_id_ < dense_hashes_.size() && dense_hashes_[last_type_id_] != 0));
  return last_type_id_;
}

absl::Status XSpaceWriter::WriteTo(const XSpace& header, OutputFile& output) {
  Progress progress("Writing the XSpace", spill_.size());
  for (const Plane& plane : planes_) {
    const std::string plane_head = plane.header.SerializeAsString();
    uint64_t size = plane_head.size() + plane.metadata_->size();
    std::vector<std::string> line_heads;
    for (const Line& line : plane.lines_) {
      const std::string head = line.header.SerializeAsString();
      line_heads.push_back(
          Field(XPlane::kLinesFieldNumber, kSized, head.size() + line.events->size()) + head);
      size += line_heads.back().size() + line.events->size();
    }
    output.Write(Field(XSpace::kPlanesFieldNumber, kSized, size) + plane_head);
    for (size_t i = 0; i < line_heads.size(); ++i) {
      output.Write(line_heads[i]);
      RETURN_IF_ERROR(spill_.MoveTo(*plane.lines_[i].events, output, progress));
    }
    RETURN_IF_ERROR(spill_.MoveTo(*plane.metadata_, output, progress));
  }
  output.Write(header.SerializeAsString());
  return output.status();
}

}  // namespace planetrace
