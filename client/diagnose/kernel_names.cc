#include "client/diagnose/kernel_names.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "re2/re2.h"

namespace planetrace::report {
namespace {

// Each is a word with the punctuation that follows it, so together they make up the name.
using KernelWords = std::vector<std::string>;

constexpr absl::string_view kGap = "...";

// "kentry<Rmsnorm2dFwd, ...>" for "_ZN7ck_tile6kentryI...12Rmsnorm2dFwd...": each identifier
// follows its length. A demangler is not used, since it fails on newer types such as bfloat16, and
// its output can grow exponentially.
std::string IdentifiersOfMangled(absl::string_view name) {
  constexpr size_t kShortestIdentifier = 3;
  const auto is_in_word = [](char c) { return absl::ascii_isalnum(c) || c == '_'; };
  std::string function;
  std::string arguments;
  bool is_in_function = true;
  for (size_t at = 0; at < name.size();) {
    const size_t end = std::min(name.find_first_not_of("0123456789", at), name.size());
    size_t length = 0;
    // The numbers in a literal like "Li128E" and in the type "DF16b" are no lengths.
    const bool is_other_number = at >= 2 && (name[at - 2] == 'L' || name.substr(at - 2, 2) == "DF");
    const bool is_identifier =
        !is_other_number && absl::SimpleAtoi(name.substr(at, end - at), &length) &&
        length >= kShortestIdentifier && length <= name.size() - end && name[end] != '_' &&
        std::ranges::all_of(name.substr(end, length), is_in_word);
    if (!is_identifier) {
      is_in_function = function.empty();
      at = std::max(end, at + 1);
      continue;
    }
    if (is_in_function) {
      function = std::string(name.substr(end, length));
    } else {
      absl::StrAppend(&arguments, arguments.empty() ? "" : ", ", name.substr(end, length));
    }
    at = end + length;
  }
  if (function.empty()) return std::string(name);
  return arguments.empty() ? function : absl::StrCat(function, "<", arguments, ">");
}

// Without the return type, namespaces, parameter lists and the numbers of lambdas. A lambda's first
// parameter stays, since in PyTorch it is the type of the elements, unless it is an index.
std::string PlainKernelName(absl::string_view name) {
  static const LazyRE2 kTypedLambda = {R"(::\{lambda\(([^(),]+)[^()]*\)#\d+\})"};
  static const LazyRE2 kNoise = {
      R"(::\{lambda\((int)?\)#\d+\}|::operator\(\)\(\)( const)?|\(anonymous namespace\)::|<unnamed>::)"};
  static const LazyRE2 kNamespace = {R"(\b\w+::)"};
  if (absl::StartsWith(name, "_Z")) return IdentifiersOfMangled(name);
  std::string text(absl::StripPrefix(name, "void "));
  RE2::GlobalReplace(&text, *kNoise, "");
  RE2::GlobalReplace(&text, *kTypedLambda, "[\\1]");
  RE2::GlobalReplace(&text, *kNamespace, "");
  // The types in which PyTorch's kernels take pointers to their operands, and find offsets.
  static const LazyRE2 kPlumbing = {R"(, ([aA]rray<char ?\*, \w+>|\w*OffsetCalculator<[^<>]*>))"};
  RE2::GlobalReplace(&text, *kPlumbing, "");
  std::string plain;
  int depth = 0;
  for (const char letter : text) {
    if (letter == '(') ++depth;
    if (depth == 0 && letter == '>' && plain.ends_with(' ')) plain.pop_back();
    if (depth == 0) plain += letter;
    if (letter == ')' && depth > 0) --depth;
  }
  return plain.empty() ? std::string(name) : plain;
}

// A long identifier, like those of cuBLAS, is split at its underscores.
KernelWords WordsOfKernel(absl::string_view name, size_t max_word_bytes) {
  const auto is_letter = [](char c) { return absl::ascii_isalnum(c) || (c & 0x80) != 0; };
  const auto is_in_identifier = [&](char c) { return is_letter(c) || c == '_'; };
  KernelWords words;
  while (!name.empty()) {
    const absl::string_view ahead = name.substr(0, max_word_bytes);
    const auto* end = std::ranges::find_if_not(ahead, is_in_identifier);
    if (end == ahead.end() && ahead.size() < name.size())
      end = std::ranges::find_if_not(ahead, is_letter);
    auto size = static_cast<size_t>(std::find_if(end, ahead.end(), is_letter) - ahead.begin());
    while (size > 1 && size < name.size() && (name[size] & 0xc0) == 0x80) --size;
    words.emplace_back(name.substr(0, size));
    name.remove_prefix(size);
  }
  return words;
}

absl::string_view StemOf(absl::string_view word) {
  return word.substr(0, word.find_last_not_of("<>[], *&_") + 1);
}

// For each name, the places at which others that begin like it go another way, the last first. A
// name that keeps its words there differs from all of them.
std::vector<std::vector<size_t>> ForksOf(const std::vector<KernelWords>& names) {
  std::vector<size_t> order(names.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, [&](size_t a, size_t b) { return names[a] < names[b]; });
  std::vector<std::vector<size_t>> forks(names.size());
  for (int direction = 0; direction < 2; ++direction, std::ranges::reverse(order)) {
    std::vector<size_t> open;  // Where the names so far part from the latest one.
    for (size_t i = 1; i < order.size(); ++i) {
      const KernelWords& own = names[order[i]];
      const auto place =
          static_cast<size_t>(std::ranges::mismatch(own, names[order[i - 1]]).in1 - own.begin());
      while (!open.empty() && open.back() >= place) open.pop_back();
      if (place < own.size()) open.push_back(place);
      forks[order[i]].insert(forks[order[i]].end(), open.begin(), open.end());
    }
  }
  for (std::vector<size_t>& places : forks) std::ranges::sort(places, std::greater());
  return forks;
}

// Some of a name's words, in their order and with a gap where others are left out.
class WordChoice {
 public:
  explicit WordChoice(const KernelWords& words) : words_(words), is_kept_(words.size()) {}

  // It is left out if the result would be longer than `max_bytes`.
  bool Keep(size_t i, size_t max_bytes) {
    if (is_kept_[i]) return true;
    const size_t gaps =
        (i > 0 && !is_kept_[i - 1] ? 1 : 0) + (i + 1 < words_.size() && !is_kept_[i + 1] ? 1 : 0);
    const size_t bytes = bytes_ - kGap.size() + gaps * kGap.size() + words_[i].size();
    if (bytes > max_bytes) return false;
    bytes_ = bytes;
    is_kept_[i] = true;
    return true;
  }

  std::string Text() const {
    std::string text;
    for (size_t i = 0; i < words_.size(); ++i) {
      if (is_kept_[i]) text += words_[i];
      if (!is_kept_[i] && (i == 0 || is_kept_[i - 1])) absl::StrAppend(&text, kGap);
    }
    return text;
  }

 private:
  const KernelWords& words_;
  std::vector<bool> is_kept_;
  size_t bytes_ = kGap.size();
};

// `uses` says in how many of the names each stem occurs.
std::string FitKernelName(const KernelWords& words, const std::vector<size_t>& forks,
                          const absl::flat_hash_map<absl::string_view, size_t>& uses,
                          size_t max_bytes) {
  constexpr size_t kShortestTellingStem = 6;  // Numbers, "float" and "true" tell little.
  if (words.empty()) return "";
  WordChoice choice(words);
  choice.Keep(0, max_bytes);
  size_t head = 1;  // The words of the function's own name.
  while (head < words.size() && words[head - 1].ends_with('_')) ++head;
  for (size_t i = 1; i < head && choice.Keep(i, max_bytes / 2);) ++i;
  for (const size_t place : forks) choice.Keep(place, max_bytes);

  // Of a template's arguments, those that name an operation say most, and the innermost come last.
  static const LazyRE2 kOperation = {"[Kk]ernel|[Ff]unctor|Ops?$|gemm"};
  std::vector<std::tuple<bool, size_t, size_t>> telling;  // In the order of preference.
  absl::flat_hash_set<absl::string_view> seen;
  for (size_t i = head; i < words.size(); ++i) {
    const std::string stem(StemOf(words[i]));
    if (stem.size() < kShortestTellingStem || !seen.insert(StemOf(words[i])).second) continue;
    telling.emplace_back(!RE2::PartialMatch(stem, *kOperation), uses.at(stem), words.size() - i);
  }
  std::ranges::sort(telling);
  for (const auto& [is_plain, count, from_end] : telling) {
    choice.Keep(words.size() - from_end, max_bytes);
  }
  for (size_t i = 0; i < words.size() && choice.Keep(i, max_bytes);) ++i;
  return choice.Text();
}

}  // namespace

std::vector<std::string> ShortKernelNames(std::span<const std::string> names, size_t max_bytes) {
  std::vector<std::string> plain;
  std::vector<KernelWords> words;
  plain.reserve(names.size());
  words.reserve(names.size());
  absl::flat_hash_map<absl::string_view, size_t> uses;
  absl::flat_hash_set<std::string> taken;
  for (const std::string& name : names) {
    if (name.size() <= max_bytes) taken.insert(name);
    plain.push_back(name.size() <= max_bytes ? name : PlainKernelName(name));
    absl::flat_hash_set<absl::string_view> stems;
    for (const std::string& word : words.emplace_back(WordsOfKernel(plain.back(), max_bytes / 2))) {
      if (stems.insert(StemOf(word)).second) ++uses[StemOf(word)];
    }
  }
  const std::vector<std::vector<size_t>> forks = ForksOf(words);
  absl::flat_hash_map<absl::string_view, std::string> chosen;
  absl::flat_hash_map<std::string, size_t> twins;
  std::vector<std::string> result;
  result.reserve(names.size());
  for (size_t i = 0; i < names.size(); ++i) {
    const auto [entry, is_new] = chosen.try_emplace(names[i], plain[i]);
    if (is_new && names[i].size() > max_bytes) {
      const auto fit = [&](size_t room) {
        return plain[i].size() <= room ? plain[i] : FitKernelName(words[i], forks[i], uses, room);
      };
      // Names that differ only in what was dropped, as overloads do, are numbered.
      const std::string first = entry->second = fit(max_bytes);
      while (!taken.insert(entry->second).second) {
        const std::string number = absl::StrCat(" #", ++twins[first] + 1);
        entry->second = fit(max_bytes - number.size()) + number;
      }
    }
    result.push_back(entry->second);
  }
  return result;
}

std::string ShortKernelName(const std::string& name, size_t max_bytes) {
  return ShortKernelNames({&name, 1}, max_bytes)[0];
}

}  // namespace planetrace::report
