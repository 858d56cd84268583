#include "client/session/fold_lines.h"

#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "client/session/fold_hosts.h"
#include "proto/base/outcome.h"
#include "proto/base/units.h"
#include "re2/re2.h"

namespace planetrace {
namespace {

// A line, taken apart.
struct Remark {
  size_t index = 0;
  std::string host;     // Empty if it has no subject.
  std::string process;  // Such as " rank 0 (pid 41)". Empty if it is about the host.
  std::string rank;
  std::string text;
};
using Remarks = std::vector<const Remark*>;

Remark RemarkOf(size_t index, const std::string& line) {
  static const LazyRE2 kSubject = {R"((\S+)( rank (\d{1,9}) \(pid \d+\)| pid \d+)?: )"};
  Remark remark{index};
  re2::StringPiece rest(line);
  RE2::Consume(&rest, *kSubject, &remark.host, &remark.process, &remark.rank);
  remark.text = std::string(rest);
  return remark;
}

// What is left of the text without the name of its host and without any address.
std::string WithoutPlaces(const Remark& remark) {
  static const LazyRE2 kAddress = {R"(\S+:\d+)"};
  std::string text = remark.text;
  RE2::GlobalReplace(&text, *kAddress, "@");
  return remark.host.empty() ? text : absl::StrReplaceAll(text, {{remark.host, "@"}});
}

std::string WithoutFigures(std::string text) {
  static const LazyRE2 kFigure = {R"(\d[\d,.]*( (ns|us|µs|ms|s|min|h|B|[KMGT]iB)\b)?)"};
  RE2::GlobalReplace(&text, *kFigure, "#");
  return text;
}

// Such as " ranks 0-127". Empty for lines about hosts.
std::string ProcessesOf(const Remarks& remarks) {
  if (remarks[0]->process.empty()) return "";
  std::set<int32_t> ranks;
  for (const Remark* remark : remarks) {
    if (!remark->rank.empty()) ranks.insert(std::stoi(remark->rank));
  }
  // Workers share their rank's number, and two jobs have the same numbers.
  if (ranks.size() == remarks.size()) return " ranks " + BriefRanks(ranks);
  return " " + Plural(remarks.size(), "process", "processes");
}

std::string OneLineFor(const Remarks& remarks, const std::string& first_line) {
  const Remark& first = *remarks[0];
  std::vector<std::string> hosts;
  bool have_one_subject = true;
  bool have_one_text = true;
  for (const Remark* remark : remarks) {
    if (hosts.empty() || hosts.back() != remark->host) hosts.push_back(remark->host);
    have_one_subject &= remark->host == first.host && remark->process == first.process;
    have_one_text &= remark->text == first.text;
  }
  if (have_one_subject) {
    return absl::StrCat(first_line, " (and ", FormatCount(remarks.size() - 1), " more like it)");
  }
  std::string line =
      absl::StrCat(BriefHosts(std::move(hosts)), ProcessesOf(remarks), ": ", first.text);
  if (have_one_text) return line;
  return absl::StrCat(line, " (of ", first.host, first.process, "; the others are alike)");
}

}  // namespace

std::vector<std::string> FoldLines(const std::vector<std::string>& lines) {
  if (lines.size() <= kMostUnfolded) return lines;
  std::vector<Remark> remarks;
  remarks.reserve(lines.size());
  for (const std::string& line : lines) remarks.push_back(RemarkOf(remarks.size(), line));

  // By the kind of subject and the words, and then by the figures too.
  std::map<std::tuple<bool, bool, std::string>, std::map<std::string, Remarks>> alike;
  for (const Remark& remark : remarks) {
    const std::string text = WithoutPlaces(remark);
    alike[{remark.host.empty(), remark.process.empty(), WithoutFigures(text)}][text].push_back(
        &remark);
  }
  std::map<size_t, std::string> by_place;
  const auto add = [&](const Remarks& group) {
    if (group.size() > kMostUnfolded) {
      by_place[group[0]->index] = OneLineFor(group, lines[group[0]->index]);
      return;
    }
    for (const Remark* remark : group) by_place[remark->index] = lines[remark->index];
  };
  for (const auto& [words, by_figures] : alike) {
    // A figure that few lines have, such as another signal's number, is worth a line of its own.
    if (by_figures.size() <= kMostUnfolded) {
      for (const auto& [text, group] : by_figures) add(group);
      continue;
    }
    Remarks all;
    for (const auto& [text, group] : by_figures) all.insert(all.end(), group.begin(), group.end());
    std::ranges::sort(all, {}, &Remark::index);
    add(all);
  }
  std::vector<std::string> folded;
  folded.reserve(by_place.size());
  for (auto& [index, line] : by_place) folded.push_back(std::move(line));
  return folded;
}

std::vector<std::string> ReasonsAndNotesOf(const v1::Manifest& manifest) {
  std::vector<std::string> lines;
  const auto add = [&lines](const std::string& label, const auto& subject) {
    if (!subject.reason().empty()) {
      lines.push_back(absl::StrCat(label, ": ", subject.status(), ": ", subject.reason()));
    }
    for (const std::string& note : subject.notes()) {
      lines.push_back(absl::StrCat(label, ": note: ", note));
    }
  };
  for (const v1::Host& host : manifest.hosts()) {
    add(host.name(), host);
    for (const v1::Process& process : host.processes()) {
      add(absl::StrCat(host.name(), " ", ProcessLabel(process)), process);
    }
  }
  return lines;
}

}  // namespace planetrace
