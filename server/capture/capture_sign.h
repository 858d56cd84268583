#pragma once

#include <filesystem>

namespace planetrace {

// The file that tells a starting process to wait and join the capture: see kCaptureSignName in
// tracer/abi/messages.h. It is removed with this object.
class CaptureSign {
 public:
  explicit CaptureSign(const std::filesystem::path& runtime_dir);
  CaptureSign(const CaptureSign&) = delete;
  CaptureSign& operator=(const CaptureSign&) = delete;
  ~CaptureSign();

  // Call it every second.
  void Renew() const;

 private:
  const std::filesystem::path path_;
};

}  // namespace planetrace
