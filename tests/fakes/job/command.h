// One command of fake_cuda_job, and the tables that commands are looked up in.

#ifndef TESTS_FAKES_JOB_COMMAND_H_
#define TESTS_FAKES_JOB_COMMAND_H_

#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "tests/fakes/cuda/driver.h"
#include "tests/fakes/knobs.h"

namespace fakes::job {

// What follows a command's name: positional words, and KEY=VALUE options in any place.
class Arguments {
 public:
  explicit Arguments(std::string_view text) : text_(text) {
    for (const std::string& word : Split(text, ' ')) {
      const size_t equals = word.find('=');
      if (equals == std::string::npos) {
        words_.push_back(word);
      } else {
        options_[word.substr(0, equals)] = word.substr(equals + 1);
      }
    }
  }

  const std::string& text() const { return text_; }

  const std::string& Word(size_t index) const {
    if (index >= words_.size()) throw std::runtime_error("too few arguments");
    return words_[index];
  }
  uint64_t Number(size_t index) const { return Parse(Word(index)); }
  uint64_t Number(size_t index, uint64_t fallback) const {
    return index < words_.size() ? Number(index) : fallback;
  }

  std::string Text(const std::string& key, const std::string& fallback = "") const {
    const auto found = options_.find(key);
    return found == options_.end() ? fallback : found->second;
  }
  template <typename Integer>
  Integer Option(const std::string& key, Integer fallback) const {
    const std::string value = Text(key);
    return value.empty() ? fallback : static_cast<Integer>(Parse(value));
  }

 private:
  static uint64_t Parse(const std::string& word) { return std::stoull(word, nullptr, 0); }

  std::string text_;
  std::vector<std::string> words_;
  std::map<std::string, std::string> options_;
};

// A command fails by throwing std::exception.
using Commands = std::map<std::string, void (*)(const Arguments&), std::less<>>;

Commands CudaCommands();
Commands NcclCommands();
Commands NvtxCommands();
Commands ProfilerCommands();

// The stream that a command's `stream=` names on the current device, created on first use.
Stream* FindStream(const Arguments& arguments);

// Makes the answer to this line "ok NUMBER".
void Reply(int64_t number);

// The folder that holds this program.
std::string ProgramFolder();

}  // namespace fakes::job

#endif  // TESTS_FAKES_JOB_COMMAND_H_
