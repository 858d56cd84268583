#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/stacks/line_table.h"
#include "server/stacks/resolved_frame.h"
#include "server/stacks/splicer.h"
#include "tracer/abi/stack_records.h"

namespace planetrace {

// Gives names and lines to one process's raw stacks. It trusts nothing in them.
class StackResolver {
 public:
  void ForgetFunctions();
  // `record` is a whole kPythonFunction. False if it is malformed.
  bool AddFunction(absl::string_view record);
  // `rest` is what follows `sample` in its record. The outermost frame comes first. Empty if the
  // record is malformed.
  std::optional<std::vector<ResolvedFrame>> Resolve(const abi::ThreadSample& sample,
                                                    absl::string_view rest,
                                                    const std::optional<UnwoundStack>& native);

 private:
  struct Code {
    std::shared_ptr<const SampledFunction> function;
    LineTable lines;
  };

  ResolvedFrame ResolvePython(const abi::PythonFrame& frame) const;

  absl::flat_hash_map<uint32_t, Code> codes_;
  // A function that has been replaced counts for as long as a frame keeps it alive.
  const std::shared_ptr<size_t> code_bytes_ = std::make_shared<size_t>();
  Splicer splicer_;
};

}  // namespace planetrace
