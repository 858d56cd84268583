#include "client/report/pprof.h"

#include <cmath>
#include <map>

#include "absl/strings/str_cat.h"
#include "client/export/output_file.h"
#include "client/scan/scan.h"
#include "proto/base/status.h"
#include "proto/pprof.pb.h"
#include "proto/xplane/string_interner.h"

namespace planetrace::report {
namespace {

// Every sample spells out its whole stack, so a profile grows with the square of its depth. Past
// this depth, a frame is written as if the deepest frame that is kept had called it.
constexpr uint32_t kMaxPprofDepth = 512;

// Serialized messages merge when they follow each other, so samples go out one at a time and the
// tables that they point into come last.
class PprofWriter {
 public:
  PprofWriter(const Profile& profile, PprofStacks stacks, OutputFile& output)
      : profile_(profile), stacks_(stacks), output_(output) {
    StringOf("");
  }

  void Write(int64_t origin_ns) {
    const Tree& tree = stacks_ == PprofStacks::kPython ? profile_.code : profile_.scopes;
    std::vector<uint32_t> locations(tree.size());
    std::vector<uint32_t> depths(tree.size());
    std::vector<NodeId> callers(tree.size());
    std::map<std::pair<NodeId, uint32_t>, Values> deep;  // By caller and location.
    const auto write = [&](NodeId caller, uint32_t location, const Values& values) {
      pprof::Profile piece;
      pprof::Sample& sample = *piece.add_sample();
      sample.add_location_id(location);
      for (NodeId at = caller; at != kRoot; at = tree[at].parent) {
        sample.add_location_id(locations[at]);
      }
      sample.add_value(values.calls);
      sample.add_value(std::llround(ToNs(values.host_ps)));
      sample.add_value(std::llround(ToNs(values.device_ps)));
      output_.Write(piece.SerializeAsString());
    };
    for (NodeId id = kRoot + 1; id < tree.size(); ++id) {
      const Node& node = tree[id];
      locations[id] = LocationOf(node);
      depths[id] = depths[node.parent] + 1;
      const bool is_deep = depths[id] > kMaxPprofDepth;
      callers[id] = is_deep ? callers[node.parent] : node.parent;
      if (node.calls.count() == 0 && node.self_ps == 0 && node.device_ps == 0) continue;
      if (is_deep) {
        deep[{callers[id], locations[id]}].Add(node);
      } else {
        write(callers[id], locations[id], Values().Add(node));
      }
    }
    for (const auto& [place, values] : deep) write(place.first, place.second, values);
    if (!deep.empty()) {
      tables_.add_comment(StringOf(absl::StrCat("Frames that are deeper than ", kMaxPprofDepth,
                                                " are all shown at that depth.")));
    }
    Describe(origin_ns);
    output_.Write(tables_.SerializeAsString());
  }

 private:
  struct Values {
    int64_t calls = 0;
    SumPs host_ps = 0;
    SumPs device_ps = 0;

    Values& Add(const Node& node) {
      calls += node.calls.count();
      host_ps += node.self_ps;
      device_ps += node.device_ps;
      return *this;
    }
  };

  uint32_t StringOf(absl::string_view text) {
    return strings_.Intern(text, [&] {
      tables_.add_string_table(std::string(text));
      return tables_.string_table_size() - 1;
    });
  }

  uint32_t LocationOf(const Node& node) {
    const std::string label = profile_.LabelOf(node);
    return locations_.Intern(label, [&] {
      const analysis::FrameName frame = stacks_ == PprofStacks::kPython
                                            ? analysis::ParseFrameName(label)
                                            : analysis::FrameName{.function = label};
      const std::string stem = std::filesystem::path(frame.file).stem();
      const int id = tables_.function_size() + 1;
      pprof::Function& function = *tables_.add_function();
      function.set_id(id);
      function.set_name(StringOf(stem.empty() ? frame.function : stem + ":" + frame.function));
      function.set_filename(StringOf(frame.file));
      function.set_start_line(frame.line);
      pprof::Location& location = *tables_.add_location();
      location.set_id(id);
      location.set_mapping_id(1);
      pprof::Line& line = *location.add_line();
      line.set_function_id(id);
      line.set_line(frame.line);
      return id;
    });
  }

  void Describe(int64_t origin_ns) {
    for (const auto& [type, unit] : {std::pair{"count", "count"},
                                     {"host_time", "nanoseconds"},
                                     {"device_time", "nanoseconds"}}) {
      pprof::ValueType& value = *tables_.add_sample_type();
      value.set_type(StringOf(type));
      value.set_unit(StringOf(unit));
    }
    tables_.set_default_sample_type(StringOf("host_time"));
    tables_.set_time_nanos(origin_ns);
    tables_.set_duration_nanos(profile_.window.ps() / 1000);
    for (const std::string& line : profile_.missing) tables_.add_comment(StringOf(line));
    for (const std::string& line : profile_.notes) tables_.add_comment(StringOf(line));
    pprof::Mapping& mapping = *tables_.add_mapping();
    mapping.set_id(1);
    mapping.set_has_functions(true);
    mapping.set_has_filenames(true);
    mapping.set_has_line_numbers(true);
  }

  const Profile& profile_;
  PprofStacks stacks_;
  OutputFile& output_;
  pprof::Profile tables_;
  StringInterner strings_;
  StringInterner locations_;
};

}  // namespace

absl::StatusOr<PprofStacks> ExportPprof(Session& session, const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const auto output, OutputFile::Create(path, /*always_gzip=*/true));
  ASSIGN_OR_RETURN(const std::unique_ptr<Profile> profile, Scan(session));
  const PprofStacks stacks = profile->code.HasCalls() ? PprofStacks::kPython : PprofStacks::kScopes;
  PprofWriter(*profile, stacks, *output).Write(session.origin_ns());
  RETURN_IF_ERROR(output->Commit());
  return stacks;
}

}  // namespace planetrace::report
