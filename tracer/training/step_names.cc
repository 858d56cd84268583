#include "tracer/training/step_names.h"

#include <algorithm>
#include <charconv>
#include <initializer_list>

namespace planetrace::agent {
namespace {

// The job's locale must not matter, so these do without <cctype>.
char LowerAscii(char letter) {
  return letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
}

// `word` is in lower case.
bool EndsWithWord(std::string_view text, std::string_view word) {
  return text.size() >= word.size() &&
         std::equal(word.rbegin(), word.rend(), text.rbegin(),
                    [](char wanted, char letter) { return wanted == LowerAscii(letter); });
}

bool HasAnyWord(std::string_view text, std::initializer_list<std::string_view> words) {
  for (; !text.empty(); text.remove_suffix(1)) {
    for (const std::string_view word : words) {
      if (EndsWithWord(text, word)) return true;
    }
  }
  return false;
}

// The text before its last run of those characters.
std::string_view WithoutTrailing(std::string_view text, std::string_view characters) {
  return {text.data(), text.find_last_not_of(characters) + 1};
}

}  // namespace

std::optional<NamedStep> ParseStepAnnotation(std::string_view text) {
  constexpr std::string_view kKey = "step_num=";
  if (!text.ends_with('#')) return std::nullopt;
  const size_t name_size = text.find('#');
  for (size_t at = name_size; at < text.size() - 1; at = text.find(',', at + 1)) {
    std::string_view argument = text;
    argument.remove_prefix(at + 1);
    if (!argument.starts_with(kKey)) continue;
    int64_t number = 0;
    const auto [end, error] = std::from_chars(argument.data() + kKey.size(), text.end(), number);
    if (error == std::errc() && (*end == ',' || *end == '#')) {
      return NamedStep{{text.data(), name_size}, number};
    }
  }
  return std::nullopt;
}

std::optional<NamedStep> ParseNumberedStep(std::string_view text) {
  if (text.empty() || text.back() < '0' || text.back() > '9') return std::nullopt;
  const std::string_view before_number = WithoutTrailing(text, "0123456789");
  const std::string_view name = WithoutTrailing(before_number, " _#:=-");
  const bool is_plain = std::ranges::all_of(name, [](char letter) {
    return (LowerAscii(letter) >= 'a' && LowerAscii(letter) <= 'z') || letter == '_' ||
           letter == ' ';
  });
  const bool names_step =
      EndsWithWord(name, "step") || EndsWithWord(name, "iter") || EndsWithWord(name, "iteration");
  int64_t number = 0;
  if (!is_plain || !names_step ||
      std::from_chars(before_number.end(), text.end(), number).ec != std::errc()) {
    return std::nullopt;
  }
  return NamedStep{name, number};
}

bool IsNamedLikeTrainingStep(std::string_view function) {
  return HasAnyWord(function, {"step", "train", "update"}) &&
         !HasAnyWord(function, {"eval", "valid", "val_", "test", "predict", "infer", "init",
                                "create", "metric", "constrain"});
}

}  // namespace planetrace::agent
