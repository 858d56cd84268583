#include "client/report/pprof.h"

#include <cmath>
#include <map>

#include "absl/strings/str_cat.h"
#include "client/export/output_file.h"
#include "client/report/views.h"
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
  PprofWriter(const Profile& profile, OutputFile& output)
      : profile_(profile),
        output_(output),
        has_stacks_(profile.HasStacks()),
        has_samples_(!profile.samples.times().empty()) {
    StringOf("");
  }

  void Write(int64_t origin_ns, const std::vector<std::string>& notes) {
    if (profile_.code.HasCalls() || !has_stacks_)
      WriteTimed(has_stacks_ ? profile_.code : profile_.scopes);
    WriteSampled();
    if (is_too_deep_) {
      tables_.add_comment(StringOf(absl::StrCat("Frames that are deeper than ", kMaxPprofDepth,
                                                " are all shown at that depth.")));
    }
    for (const std::string& line : notes) tables_.add_comment(StringOf(line));
    Describe(origin_ns);
    output_.Write(tables_.SerializeAsString());
  }

 private:
  struct Values {
    int64_t calls = 0;
    double host_ns = 0;
    double device_ns = 0;
    double samples = 0;

    Values& Add(const Node& node) {
      calls += node.calls.count();
      host_ns += ToNs(node.self_ps);
      device_ns += ToNs(node.device_ps);
      return *this;
    }
  };
  // One frame of a tree of stacks. Frame 0 is the root.
  struct Link {
    uint32_t caller = 0;
    uint32_t depth = 0;
    uint32_t location = 0;
  };
  using Labels = std::vector<std::pair<absl::string_view, absl::string_view>>;

  // `links` must have the frame's parent already.
  static Link LinkBelow(const std::vector<Link>& links, uint32_t parent, uint32_t location) {
    const uint32_t depth = links[parent].depth + 1;
    return {depth > kMaxPprofDepth ? links[parent].caller : parent, depth, location};
  }

  void WriteSample(const std::vector<Link>& links, const Link& leaf, const Values& values,
                   const Labels& labels) {
    is_too_deep_ = is_too_deep_ || leaf.depth > kMaxPprofDepth;
    pprof::Profile piece;
    pprof::Sample& sample = *piece.add_sample();
    sample.add_location_id(leaf.location);
    for (uint32_t at = leaf.caller; at != 0; at = links[at].caller) {
      sample.add_location_id(links[at].location);
    }
    sample.add_value(values.calls);
    sample.add_value(std::llround(values.host_ns));
    sample.add_value(std::llround(values.device_ns));
    if (has_samples_) sample.add_value(std::llround(values.samples));
    for (const auto& [key, text] : labels) {
      pprof::Label& label = *sample.add_label();
      label.set_key(StringOf(key));
      label.set_str(StringOf(text));
    }
    output_.Write(piece.SerializeAsString());
  }

  void WriteTimed(const Tree& tree) {
    const Labels labels = has_samples_ ? Labels{{"source", "timed"}} : Labels{};
    std::vector<Link> links(1);
    std::map<std::pair<uint32_t, uint32_t>, Values> deep;  // By caller and location.
    for (NodeId id = kRoot + 1; id < tree.size(); ++id) {
      const Node& node = tree[id];
      const Link link = LinkBelow(
          links, node.parent, LocationOf(profile_.LabelOf(node), node.kind == Kind::kNative, 0));
      links.push_back(link);
      if (node.calls.count() == 0 && node.self_ps == 0 && node.device_ps == 0) continue;
      if (link.depth > kMaxPprofDepth) {
        deep[{link.caller, link.location}].Add(node);
      } else {
        WriteSample(links, link, Values().Add(node), labels);
      }
    }
    for (const auto& [place, values] : deep) {
      WriteSample(links, {place.first, kMaxPprofDepth + 1, place.second}, values, labels);
    }
  }

  void WriteSampled() {
    if (!has_samples_) return;
    const SampledStacks& stacks = profile_.samples;
    std::vector<Link> links(1);
    for (StackId id = kNoStack + 1; id < stacks.size(); ++id) {
      const SampledStacks::Frame& frame = stacks[id];
      links.push_back(
          LinkBelow(links, frame.caller,
                    LocationOf(profile_.names[frame.name], frame.is_native, frame.line)));
    }
    for (const auto& [key, time] : stacks.times()) {
      const double ns = time.untimed_ns();
      if (ns <= 0) continue;
      Labels labels = {{"source", "samples"}, {"state", NameOf(key.activity)}};
      if (key.detail != kNoName) {
        labels.emplace_back(key.activity == ThreadActivity::kBlocked ? "system_call" : "gil_holder",
                            profile_.names[key.detail]);
      }
      WriteSample(links, links[key.stack], {.host_ns = ns, .samples = time.samples * ns / time.ns},
                  labels);
    }
  }

  uint32_t StringOf(absl::string_view text) {
    return strings_.Intern(text, [&] {
      tables_.add_string_table(std::string(text));
      return tables_.string_table_size() - 1;
    });
  }

  uint32_t FunctionOf(const std::string& label, bool is_native) {
    return functions_.Intern(label, [&] {
      pprof::Function& function = *tables_.add_function();
      function.set_id(tables_.function_size());
      if (is_native) {
        // Two libraries' functions may have one name, so the library stays part of it.
        function.set_name(StringOf(label));
        function.set_filename(StringOf(SplitNativeName(label).library));
        return tables_.function_size();
      }
      const analysis::FrameName frame =
          has_stacks_ ? analysis::ParseFrameName(label) : analysis::FrameName{.function = label};
      const std::string stem = std::filesystem::path(frame.file).stem();
      function.set_name(StringOf(stem.empty() ? frame.function : stem + ":" + frame.function));
      function.set_filename(StringOf(frame.file));
      function.set_start_line(frame.line);
      return tables_.function_size();
    });
  }

  // With no `running_line`, it is the function's first.
  uint32_t LocationOf(const std::string& label, bool is_native, int32_t running_line) {
    const uint32_t function = FunctionOf(label, is_native);
    const int64_t number = running_line > 0
                               ? running_line
                               : tables_.function(static_cast<int>(function - 1)).start_line();
    const auto [entry, is_new] = locations_.try_emplace({function, number}, locations_.size() + 1);
    if (is_new) {
      pprof::Location& location = *tables_.add_location();
      location.set_id(entry->second);
      location.set_mapping_id(1);
      pprof::Line& line = *location.add_line();
      line.set_function_id(function);
      line.set_line(number);
    }
    return entry->second;
  }

  void Describe(int64_t origin_ns) {
    const auto add_type = [&](const char* type, const char* unit) {
      pprof::ValueType& value = *tables_.add_sample_type();
      value.set_type(StringOf(type));
      value.set_unit(StringOf(unit));
    };
    add_type("count", "count");
    add_type("host_time", "nanoseconds");
    add_type("device_time", "nanoseconds");
    if (has_samples_) {
      add_type("samples", "count");
      tables_.add_comment(
          StringOf("Time with the tag source=samples is estimated from stack samples."));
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
  OutputFile& output_;
  const bool has_stacks_;
  const bool has_samples_;
  bool is_too_deep_ = false;
  pprof::Profile tables_;
  StringInterner strings_;
  StringInterner functions_;
  absl::flat_hash_map<std::pair<uint32_t, int64_t>, uint32_t> locations_;  // By function and line.
};

}  // namespace

absl::StatusOr<std::vector<std::string>> ExportPprof(Session& session,
                                                     const std::filesystem::path& path,
                                                     bool idle_threads) {
  ASSIGN_OR_RETURN(const auto output, OutputFile::Create(path, /*always_gzip=*/true));
  ASSIGN_OR_RETURN(const std::unique_ptr<Profile> profile,
                   Scan(session, {.idle_threads = idle_threads}));
  std::vector<std::string> notes = NotesOnCode(*profile);
  if (!profile->HasStacks()) notes.emplace_back("No stacks were recorded, so scopes stand in.");
  PprofWriter(*profile, *output).Write(session.origin_ns(), notes);
  RETURN_IF_ERROR(output->Commit());
  return notes;
}

}  // namespace planetrace::report
